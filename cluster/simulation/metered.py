"""A simulated target that measures itself as a real one does, from sampled and noisy rounds."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import simpy

from foredraft.cluster.policies.capacity import Load, LoadMeter
from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.policies.rounds import Drafting
from foredraft.cluster.simulation.replica import Replica, Request

if TYPE_CHECKING:
    from foredraft.cluster.simulation.fleet import Scenario

_LEAST_TIME_FACTOR = 0.01  # so that noise cannot make a round's time negative
# A real target learns from every round. This one learns from a sample now and then, which costs far less.
_FIRST_SAMPLES = 8  # that are taken at every measurement
_SECONDS_BETWEEN_SAMPLES = 10
_SAMPLED_SECONDS = 2
_MOST_SAMPLED_ROUNDS = 200


class MeteredReplica(Replica):
    """A simulated target with a `LoadMeter`. It tells `on_finish` whether each request missed the SLO."""

    def __init__(
        self, clock: simpy.Environment, scenario: "Scenario", on_finish: Callable[[bool], None]
    ) -> None:
        super().__init__(clock, scenario.costs, on_finish=self._count_finished)
        self._scenario = scenario
        self._tell_fleet = on_finish
        easy, _ = scenario.workloads
        self._length = len(easy.survival)
        self._controller = LengthController(
            sorted({0, self._length}),
            scenario.costs.max_batch,
            fixed=self._length,
            drafting=Drafting(may_vary=False),
        )
        self.meter = LoadMeter(self._controller, scenario.slo, clock.now)
        self._sampled_at = -math.inf

    def measure(self, rng: np.random.Generator) -> Load | None:
        """Return this tick's report, and update the speed that the router sees."""
        costs = self._scenario.costs
        now = self._clock.now
        is_new = self._controller.cost.rounds < _FIRST_SAMPLES
        if self.decoding and (is_new or now - self._sampled_at >= _SECONDS_BETWEEN_SAMPLES):
            self._sampled_at = now
            self._observe_rounds(rng)
        total = self.meter.total
        total.committed = self.committed
        total.prefills = self.prefills
        total.prefill_tokens = self.prefill_tokens
        total.prefill_seconds = self.prefill_tokens * costs.prefill_token_seconds

        load = self.meter.measure(now, self.backlog.requests, waiting=len(self.waiting))
        self.backlog.speed = self.meter.speed
        if load is None:
            return None
        return replace(load, startup_seconds=self._scenario.startup_seconds)

    def _observe_rounds(self, rng: np.random.Generator) -> None:
        """Show the controller some rounds of the present batch."""
        scenario = self._scenario
        batch = len(self.decoding)
        round_seconds = scenario.costs.round_seconds(batch)
        rounds = min(max(round(_SAMPLED_SECONDS / round_seconds), 1), _MOST_SAMPLED_ROUNDS)

        easy, hard = scenario.workloads
        hard_requests = sum([request.workload for request in self.decoding])
        easy_accepted = easy.sample(rng, (batch - hard_requests) * rounds)
        hard_accepted = hard.sample(rng, hard_requests * rounds)
        accepted = np.concatenate([easy_accepted, hard_accepted]).tolist()

        # The mean of several rounds' times is less noisy than one.
        time_factor = max(rng.normal(1, scenario.noise / rounds**0.5), _LEAST_TIME_FACTOR)
        self._controller.observe(batch, self._length, accepted, round_seconds * time_factor, rounds)

    def _count_finished(self, _replica: Replica, request: Request) -> None:
        missed = not request.meets(self._scenario.slo)
        is_too_long = missed and self.meter.is_too_long(request.prompt_tokens)
        self.meter.total.finish(request.output_tokens, missed, is_too_long)
        self._tell_fleet(missed)
