"""The process that `preview` starts.

It reads a pickled list of questions from standard input, and writes their pickled answers to the file that
its one argument names. Standard output would not do, since vLLM prints there.
"""

import gc
import os
import pickle
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import Review
from foredraft.engine.preview import Preview, Question
from foredraft.engine.preview.refusals import vllm_refusals


def _import_vllm_and_answer(question: Question) -> Preview:
    def environment(pair: Pair) -> Iterator[str]:
        """Check the deployment's environment variables, many of which vLLM reads as it is imported."""
        with vllm_refusals(question):
            import_module("foredraft.engine.preview.checks")
        yield from ()  # a refusal is raised

    findings = Review().run(question.pair, environment)
    if not findings.passed:
        return Preview(findings)

    from foredraft.engine.preview.checks import answer

    return answer(question)


def main() -> None:
    gc.disable()  # the imports make millions of lasting objects
    questions: list[Question] = pickle.load(sys.stdin.buffer)
    answers = [_import_vllm_and_answer(question) for question in questions]
    Path(sys.argv[1]).write_bytes(pickle.dumps(answers))
    os._exit(0)  # tearing those objects down takes seconds


if __name__ == "__main__":
    main()
