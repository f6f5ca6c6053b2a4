"""The length controller against a sweep, of which it sees only sampled acceptances and noisy round times."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import simpy
from simpy.events import ProcessGenerator

from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.simulation.sweeps import Sweep

_LEAST_TIME_FACTOR = 0.01  # so that noise cannot make a round's time negative


@dataclass
class LengthRun:
    """What the controller did on one sweep."""

    sweep: Sweep
    tokens_per_second: float = 0
    changes: int = 0  # of the chosen length, which probes are not
    lengths: list[int] = field(default_factory=list)  # of each round

    @property
    def share_of_best(self) -> float:
        """The throughput, over that of the sweep's best fixed length."""
        best = self.sweep.points[self.sweep.best]
        return self.tokens_per_second / best.tokens_per_second

    @property
    def most_used(self) -> int:
        """The length of the most rounds."""
        [(length, _)] = Counter(self.lengths).most_common(1)
        return length


def simulate_length(sweep: Sweep, rounds: int, batch: int, noise: float, seed: int) -> LengthRun:
    """Let a new controller choose among a sweep's lengths for some rounds, at one batch size.

    `noise` is the relative standard deviation of the round times that the controller sees. Each round is
    scored at its length's true tokens and time, so that luck counts neither way.
    """
    rng = np.random.default_rng(seed)
    controller = LengthController(sorted(sweep.points), batch)
    run = LengthRun(sweep)
    clock = simpy.Environment()

    # All draws are made ahead: the accepted drafts at each length, and the error of each round's time.
    accepted_by_length = {}
    for length, point in sweep.points.items():
        draws = point.sample(rng, (rounds, batch))  # [rounds, batch]
        accepted_by_length[length] = iter(draws.tolist())
    time_factors = np.maximum(rng.normal(1, noise, rounds), _LEAST_TIME_FACTOR)  # [rounds]

    def serve() -> ProcessGenerator:
        length = controller.plan[batch]
        for time_factor in time_factors:
            next_length = controller.plan[batch]  # A round drafts the next proposal before its result is in.
            seconds = sweep.points[length].round_seconds(batch)
            yield clock.timeout(seconds)
            accepted = next(accepted_by_length[length])
            controller.observe(batch, length, accepted, seconds * time_factor)
            run.lengths.append(length)
            length = next_length

    clock.run(until=clock.process(serve()))
    tokens_per_request = sum(sweep.points[length].tokens for length in run.lengths)
    run.tokens_per_second = batch * tokens_per_request / clock.now
    run.changes = controller.changes
    return run
