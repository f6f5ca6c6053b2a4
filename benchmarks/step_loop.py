"""What the round record and the length controller cost the engine's step loop, on a tiny model.

Each of our hooks is timed from outside, less the time in the vLLM code that it wraps. Live, the hooks run
on caches that the model has just emptied; a replay times them in isolation. The controller itself runs in the
replica, whose thread is timed too.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from foredraft.cli.output.terminal import print_json
from tests.engines.lab import open_lab
from tests.support.models import make_tiny_pair

RUNS = ((6, 90), (64, 90), (64, 900))  # batch, and context
TOKENS = 100


def watched(on_step: Callable[[Any, Any], None], costs: list[tuple[int, int]]) -> Callable[[Any, Any], None]:
    def call(hosted: Any, step: Any) -> None:
        began = time.thread_time_ns()
        on_step(hosted, step)
        costs.append((len(step.decoding), time.thread_time_ns() - began))

    return call


def main() -> None:
    from foredraft.deployments.target.hosted_target import HostedTarget

    results, costs = [], list[tuple[int, int]]()
    options = {"max_num_seqs": 64, "max_num_batched_tokens": 4096, "kv_cache_memory_bytes": "512M"}
    with (
        tempfile.TemporaryDirectory() as name,
        open_lab(make_tiny_pair(Path(name)), Path(name) / "traces") as lab,
        patch(
            "foredraft.engine.launch.frontend.scheduler_class",
            lambda _: "benchmarks.timed_engine.TimedScheduler",
        ),
        patch.object(HostedTarget, "_on_step", watched(HostedTarget._on_step, costs)),
        lab.engine(
            "colocated",
            speculation={"num_speculative_tokens": "auto"},
            worker_cls="benchmarks.timed_engine.TimedWorker",
            **options,
        ) as engine,
    ):
        for batch, context in RUNS:
            costs.clear()
            for _ in range(3):
                prompts = [[1] * (context - 1) + [index] for index in range(batch)]
                engine.generate(prompts, max_tokens=TOKENS, temperature=0)
            steps = engine.call("take_times", batch)
            replica = [spent / 1e3 for size, spent in costs if size == batch]
            results.append(
                {
                    "batch": batch,
                    "context": context,
                    "steps": len(steps),
                    "live_us": statistics.median(steps),
                    "isolated_us": statistics.median(engine.call("replay", batch)),
                    "replica_thread_us": statistics.median(replica),
                }
            )
    print_json(results)


if __name__ == "__main__":
    main()
