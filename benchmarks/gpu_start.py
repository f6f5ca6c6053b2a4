"""The default pair, disaggregated under `auto`, started as on a GPU, beside its ordinary start on a CPU.

The GPU is the tests' stand-in. So this shows that a GPU's start-up sequence gives plain decoding's text, and
what that sequence costs a CPU. It says nothing of a GPU's speed.
"""

import contextlib
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import tests.conftest  # noqa: F401  # sets the environment that the tests' engines need
from benchmarks.turns import mixed_prompts, parser_with_prompt_files
from foredraft.cli.output.terminal import print_json
from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_TARGET
from tests.engines.lab import open_lab
from tests.engines.standin import GPU_DEFAULTS, MEMORY_VARIABLE
from tests.support.models import DEFAULT_SPECULATION, Pair

# Each graph is run once as it is captured, which for larger batches would take a CPU a quarter of an hour.
SIZES = {"dtype": None, "max_num_seqs": 4, "max_num_batched_tokens": 512, "max_model_len": 1024}
# Adaptive verification would time dummy steps of long contexts, which would take a CPU longer still.
ONE_LENGTH_A_STEP = DEFAULT_SPECULATION | {"enable_adaptive_verification": False}


@dataclass(frozen=True)
class Start:
    """One way to start the engines."""

    placement: str  # disaggregated, or plain for no drafter
    as_on_a_gpu: bool = False

    @property
    def engine_args(self) -> dict:
        return SIZES | (GPU_DEFAULTS if self.as_on_a_gpu else {"kv_cache_memory_bytes": "512M"})


STARTS = {
    "plain": Start("plain"),
    "ordinary": Start("disaggregated"),
    "as_on_a_gpu": Start("disaggregated", as_on_a_gpu=True),
}


def measure(lab, start: Start, prompts, tokens: int) -> tuple[dict, list[str]]:
    """Start the engines and send them one prompt at a time. Return the figures and the replies."""
    with contextlib.ExitStack() as running:
        began = time.monotonic()
        target = lab.engine(
            start.placement,
            speculation=ONE_LENGTH_A_STEP,
            async_scheduling=start.as_on_a_gpu,
            **start.engine_args,
        )
        engine = running.enter_context(target)
        if start.placement == "disaggregated":
            drafter_args = start.engine_args | {"kv_cache_memory_bytes": "256M"}
            drafter = running.enter_context(lab.drafter(speculation=ONE_LENGTH_A_STEP, **drafter_args))
            engine.use(drafter)
        ready = time.monotonic()

        replies = [engine.run(engine.chat(prompt, max_tokens=tokens, temperature=0)) for prompt in prompts]
        seconds = time.monotonic() - ready
        figures = {
            "start_seconds": ready - began,
            "tokens_per_second": sum(reply.completion_tokens for reply in replies) / seconds,
            "graphs": engine.call("report")["captured"] if start.as_on_a_gpu else None,
        }
    return figures, [reply.text for reply in replies]


def main() -> None:
    parser = parser_with_prompt_files(__doc__)
    parser.add_argument("--prompts", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    prompts = mixed_prompts(options.files)[: options.prompts]

    os.environ[MEMORY_VARIABLE] = "768"
    report = {}
    texts = {}
    pair = Pair(DEFAULT_TARGET, DEFAULT_DRAFTER)
    with tempfile.TemporaryDirectory() as traces, open_lab(pair, Path(traces), threads=2) as lab:
        for name, start in STARTS.items():  # one after another, since a lab has one engine at a time
            report[name], texts[name] = measure(lab, start, prompts, options.tokens)
            report[name]["same_text_as_plain"] = texts[name] == texts["plain"]
    print_json(report)


if __name__ == "__main__":
    main()
