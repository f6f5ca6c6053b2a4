"""The length controller against a sweep, of which it sees only sampled acceptances and noisy round times."""

from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import simpy

from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.simulation.sweeps import Sweep


@dataclass
class LengthRun:
    sweep: Sweep
    tokens_per_second: float = 0
    changes: int = 0
    lengths: list[int] = field(default_factory=list)  # of each round

    @property
    def share_of_best(self) -> float:
        return self.tokens_per_second / self.sweep.points[self.sweep.best].tokens_per_second

    @property
    def most_used(self) -> int:
        return Counter(self.lengths).most_common(1)[0][0]


def simulate_length(sweep: Sweep, rounds: int, batch: int, noise: float, seed: int) -> LengthRun:
    """Each round is scored at its length's true tokens and time, so that luck counts neither way."""
    rng, points, run = np.random.default_rng(seed), sweep.points, LengthRun(sweep)
    controller = LengthController(sorted(points), batch)
    accepted = {length: iter(point.sample(rng, (rounds, batch)).tolist()) for length, point in points.items()}
    clock = simpy.Environment()

    def serve() -> Generator[Any, None, None]:
        length = controller.plan[batch]
        for jitter in np.maximum(rng.normal(1, noise, rounds), 0.01):
            following = controller.plan[batch]  # a round drafts the next proposal before its own result is in
            yield clock.timeout(seconds := points[length].round_seconds(batch))
            controller.observe(batch, length, next(accepted[length]), seconds * jitter)
            run.lengths.append(length)
            length = following

    clock.run(clock.process(serve()))
    run.tokens_per_second = batch * sum(points[length].tokens for length in run.lengths) / clock.now
    run.changes = controller.changes
    return run
