"""The default pair, disaggregated under `auto`, started as on a GPU, beside its ordinary start on a CPU.

The GPU is the tests' stand-in, so this shows that the sequence gives plain decoding's text, and what it costs
a CPU. It says nothing of a GPU's speed.
"""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path

import tests.conftest  # noqa: F401
from benchmarks.turns import mixed_prompts
from foredraft.cli.output.terminal import print_json
from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_TARGET
from tests.engines.lab import open_lab
from tests.engines.standin import GPU_DEFAULTS, MEMORY_VARIABLE
from tests.support.models import Pair

# Each graph is run once as it is captured, which for larger batches would take a CPU a quarter of an hour.
SIZES = {"max_num_seqs": 8, "max_num_batched_tokens": 512, "max_model_len": 1024}
ORDINARY = SIZES | {"kv_cache_memory_bytes": "512M"}
AS_ON_A_GPU = SIZES | GPU_DEFAULTS
AUTO = {"num_speculative_tokens": "auto"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="prompt files; default: the built-in prompts")
    parser.add_argument("--prompts", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    os.environ[MEMORY_VARIABLE] = "768"
    prompts, results = mixed_prompts(options.files)[: options.prompts], {}
    starts = {"plain": ORDINARY, "ordinary": ORDINARY, "as_on_a_gpu": AS_ON_A_GPU}
    with (
        tempfile.TemporaryDirectory() as traces,
        open_lab(Pair(DEFAULT_TARGET, DEFAULT_DRAFTER), Path(traces)) as lab,
    ):
        for name, sizes in starts.items():  # in turn, since a lab has one engine at a time
            with contextlib.ExitStack() as stack:
                began, placement = time.monotonic(), "plain" if name == "plain" else "disaggregated"
                target = lab.engine(
                    placement, speculation=AUTO, async_scheduling=sizes is AS_ON_A_GPU, **sizes
                )
                engine = stack.enter_context(target)
                if name != "plain":
                    drafter = lab.drafter(speculation=AUTO, **sizes | {"kv_cache_memory_bytes": "256M"})
                    engine.use(stack.enter_context(drafter))
                started = time.monotonic()
                replies = [
                    engine.run(engine.chat(prompt, max_tokens=options.tokens, temperature=0))
                    for prompt in prompts
                ]
                tokens = sum(reply.raw["usage"]["completion_tokens"] for reply in replies)
                results[name] = {
                    "start_seconds": started - began,
                    "tokens_per_second": tokens / (time.monotonic() - started),
                    "texts": [reply.text for reply in replies],
                    "graphs": engine.call("report")["captured"] if sizes is AS_ON_A_GPU else None,
                }
    expected = results["plain"]["texts"]
    for result in results.values():
        result["same_text_as_plain"] = result.pop("texts") == expected
    print_json(results)


if __name__ == "__main__":
    main()
