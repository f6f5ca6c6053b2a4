"""Answer the questions on standard input, into the file that the one argument names."""

import gc
import os
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path

from foredraft.drafters.checkpoints.review import Review
from foredraft.engine.preview import Preview, Question
from foredraft.engine.preview.refusals import vllm_refusals


def _answer(question: Question) -> Preview:
    def environment(_: object) -> Iterator[str]:
        with vllm_refusals(question):  # vLLM reads many variables as it is imported
            import foredraft.engine.preview.checks  # noqa: F401
        yield from ()

    findings = Review().run(question.pair, environment)
    if not findings.passed:
        return Preview(findings)
    from foredraft.engine.preview.checks import answer

    return answer(question)


def main() -> None:
    gc.disable()  # the imports make millions of lasting objects
    questions: list[Question] = pickle.load(sys.stdin.buffer)
    answers = [_answer(question) for question in questions]
    Path(sys.argv[1]).write_bytes(pickle.dumps(answers))
    os._exit(0)  # tearing those objects down takes seconds


if __name__ == "__main__":
    main()
