"""What the round record and the length controller cost the engine's step loop, on a tiny model.

Each of our hooks is timed from outside, less the time in the vLLM code that it wraps. Live, the hooks run
on caches that the model has just emptied; a replay times them in isolation. The controller itself runs in the
replica, whose thread is timed too.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

from benchmarks.spread import spread
from foredraft.cli.output.terminal import print_json
from foredraft.deployments.target.hosted_target import HostedTarget
from foredraft.telemetry.records import Step
from tests.engines.lab import Engine, open_lab
from tests.support.models import DEFAULT_SPECULATION, make_tiny_pair

RUNS = ((6, 90), (64, 90), (64, 900))  # batch, and context
TOKENS = 100
REPEATS = 3
ENGINE = {
    "max_num_seqs": 64,
    "max_num_batched_tokens": 4096,
    "kv_cache_memory_bytes": "512M",
    "worker_cls": "benchmarks.timed_engine.TimedWorker",
}
SCHEDULER = "benchmarks.timed_engine.TimedScheduler"

OnStep = Callable[[HostedTarget, Step], None]


def timed(on_step: OnStep, replica_us: dict[int, list[float]]) -> OnStep:
    """Wrap `on_step`, so that it adds its thread's microseconds to `replica_us`, by batch size."""

    def call(hosted: HostedTarget, step: Step) -> None:
        began = time.thread_time_ns()
        on_step(hosted, step)
        elapsed = time.thread_time_ns() - began
        replica_us[len(step.decoding)].append(elapsed / 1e3)

    return call


def measure(engine: Engine, batch: int, context: int, replica_us: dict[int, list[float]]) -> dict:
    """The costs of a step, for `batch` requests with prompts of `context` tokens."""
    replica_us.clear()
    prompts = [[1] * (context - 1) + [index] for index in range(batch)]
    for _ in range(REPEATS):
        engine.generate(prompts, max_tokens=TOKENS, temperature=0)
    live_us = engine.call("take_times", batch)
    replica_thread_us = spread(replica_us[batch])  # before the replay reports its steps too
    return {
        "batch": batch,
        "context": context,
        "live_us": spread(live_us),
        "isolated_us": spread(engine.call("replay", batch)),
        "replica_thread_us": replica_thread_us,
    }


def main() -> None:
    replica_us: dict[int, list[float]] = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as directory,
        open_lab(make_tiny_pair(Path(directory)), Path(directory) / "traces") as lab,
        patch("foredraft.engine.launch.frontend.scheduler_class", return_value=SCHEDULER),
        patch.object(HostedTarget, "_on_step", timed(HostedTarget._on_step, replica_us)),
        lab.engine("colocated", speculation=DEFAULT_SPECULATION, **ENGINE) as engine,
    ):
        results = [measure(engine, batch, context, replica_us) for batch, context in RUNS]
    print_json(results)


if __name__ == "__main__":
    main()
