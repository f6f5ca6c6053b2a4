"""An autoscaled pool of simulated targets, under Foredraft's scaling policy or under Serve's default.

Two processes share the clock. One routes each request as it arrives, as the gateway does. The other wakes
every tick, as Serve's controller does, to gather the replicas' reports and resize the pool.
"""

import gc
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import simpy
from simpy.events import ProcessGenerator

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.capacity import Load, LoadMeter
from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.policies.rounds import Drafting
from foredraft.cluster.policies.routing import Backlog, candidates, route, usual_speed
from foredraft.cluster.policies.scaling import ScalingState, decide
from foredraft.cluster.simulation.replica import Costs, Replica, Request
from foredraft.cluster.simulation.serve import Delays, RequestCount
from foredraft.cluster.simulation.sweeps import Point

TICK_SECONDS = 2  # between reports, as in a deployment
_MIN_REPLICAS = 1
_LEAST_TIME_FACTOR = 0.01  # so that noise cannot make a round's time negative
# Under Serve's policy only the router needs the replicas' measurements, and speeds change slowly.
_TICKS_BETWEEN_SPEEDS = 8


@dataclass(frozen=True)
class Scenario:
    """Everything about a simulated pool but its requests and its scaling policy."""

    costs: Costs
    workloads: tuple[Point, Point]  # the easy one and the hard one
    slo: Slo
    first_replicas: int
    max_replicas: int
    gpus: int  # of one replica
    startup_seconds: float
    upscale_delay: float
    downscale_delay: float
    noise: float  # the relative standard deviation of a round's time, as a replica measures it
    seed: int


class FleetSample(NamedTuple):
    """The pool at one tick."""

    seconds: float
    replicas: int  # including those that are starting or draining
    finished: int  # requests so far
    missed: int  # those of them that missed the SLO


@dataclass
class FleetRun:
    """What a pool cost and how well it served, under one scaling policy."""

    gpu_hours: float = 0  # including those of replicas that were starting or draining
    slo_attainment: float = 0
    target_ongoing_requests: float | None = None  # the setting of Serve's policy, or None under Foredraft's
    timeline: list[FleetSample] = field(default_factory=list)


def simulate_fleet(
    scenario: Scenario, requests: list[Request], request_count: float | None = None
) -> FleetRun:
    """Serve the requests on an autoscaled pool.

    The pool scales by Foredraft's policy. Given a `request_count`, it scales by Serve's default policy with
    that as its `target_ongoing_requests`.
    """
    fleet = _Fleet(scenario, request_count)
    gc.freeze()  # The collector would otherwise scan every request again and again.
    return fleet.serve(requests)


@dataclass(slots=True)
class _Tally:
    """The requests that the whole pool has finished, and those of them that missed the SLO."""

    finished: int = 0
    missed: int = 0


class _MeteredReplica(Replica):
    """A simulated target that measures itself as a real one does, from sampled and noisy rounds."""

    def __init__(self, clock: simpy.Environment, scenario: Scenario, tally: _Tally) -> None:
        super().__init__(clock, scenario.costs, on_finish=self._count_finished)
        self._scenario = scenario
        self._tally = tally
        easy, _ = scenario.workloads
        self._length = len(easy.survival)
        self._controller = LengthController(
            (0, self._length), scenario.costs.max_batch, fixed=self._length, drafting=Drafting(may_vary=False)
        )
        self.meter = LoadMeter(self._controller, scenario.slo, clock.now)

    def measure(self, rng: np.random.Generator) -> Load | None:
        """Return this tick's report, and update the speed that the router sees."""
        costs = self._scenario.costs
        if self.decoding:
            self._observe_rounds(rng)
        total = self.meter.total
        total.committed = self.committed
        total.prefills = self.prefills
        total.prefill_tokens = self.prefill_tokens
        total.prefill_seconds = self.prefill_tokens * costs.prefill_token_seconds

        ongoing = self.backlog.requests
        load = self.meter.measure(self._clock.now, ongoing, waiting=max(ongoing - costs.max_batch, 0))
        self.backlog.speed = self.meter.speed
        if load is None:
            return None
        return replace(load, startup_seconds=self._scenario.startup_seconds)

    def _observe_rounds(self, rng: np.random.Generator) -> None:
        """Show the controller one tick's worth of rounds of the present batch."""
        scenario = self._scenario
        batch = len(self.decoding)
        round_seconds = scenario.costs.round_seconds(batch)
        rounds = max(round(TICK_SECONDS / round_seconds / 2), 1)  # Prefills are given half of the tick.

        easy, hard = scenario.workloads
        hard_requests = sum(request.workload for request in self.decoding)
        easy_accepted = easy.sample(rng, (batch - hard_requests) * rounds)
        hard_accepted = hard.sample(rng, hard_requests * rounds)
        accepted = np.concatenate([easy_accepted, hard_accepted]).tolist()

        # The mean of several rounds' times is less noisy than one.
        time_factor = max(rng.normal(1, scenario.noise / rounds**0.5), _LEAST_TIME_FACTOR)
        self._controller.observe(batch, self._length, accepted, round_seconds * time_factor, rounds)

    def _count_finished(self, _replica: Replica, request: Request) -> None:
        ttft = request.first_token - request.arrived
        decoding_seconds = request.finished - request.first_token
        missed = not self._scenario.slo.is_met(ttft, decoding_seconds, request.output_tokens)
        self.meter.total.finish(request.output_tokens, missed)
        self._tally.finished += 1
        if missed:
            self._tally.missed += 1


class _Fleet:
    """One run of the simulation: the replicas, their router and their autoscaler."""

    def __init__(self, scenario: Scenario, request_count: float | None) -> None:
        self._scenario = scenario
        self._clock = simpy.Environment()
        self._run = FleetRun(target_ongoing_requests=request_count)
        self._tally = _Tally()
        self._routing_rng = random.Random(scenario.seed)
        self._measuring_rng = np.random.default_rng(scenario.seed)

        self._serve_policy = RequestCount(request_count) if request_count else None
        self._scaling_state = ScalingState()
        self._delays = Delays(scenario.upscale_delay, scenario.downscale_delay)

        self._replica_numbers = itertools.count()
        self._starting: deque[float] = deque()  # the time at which each will be ready
        self._running: dict[str, _MeteredReplica] = {}
        self._backlogs: dict[str, Backlog] = {}  # of the running replicas
        self._draining: list[_MeteredReplica] = []
        for _ in range(scenario.first_replicas):
            self._add_replica()
        self._refresh_router()

    def serve(self, requests: list[Request]) -> FleetRun:
        """Run until every request has finished."""
        self._clock.process(self._route_arrivals(requests))
        autoscaler = self._clock.process(self._autoscale(len(requests)))
        self._clock.run(until=autoscaler)
        self._run.slo_attainment = 1 - self._tally.missed / self._tally.finished
        return self._run

    def _route_arrivals(self, requests: list[Request]) -> ProcessGenerator:
        for request in requests:
            yield self._clock.timeout(max(request.arrived - self._clock.now, 0))
            chosen = route(
                backlogs=self._backlogs,
                names=candidates(self._shuffled_names, self._routing_rng.random()),
                usual=self._usual_speed,
                prompt_tokens=request.prompt_tokens,
                max_tokens=math.inf,
                cached={},
            )
            replica = self._running[chosen.replica]
            replica.meter.total.arrived += 1
            replica.submit(request)

    def _autoscale(self, total_requests: int) -> ProcessGenerator:
        while self._tally.finished < total_requests:
            yield self._clock.timeout(TICK_SECONDS)
            self._draining = [replica for replica in self._draining if replica.backlog.requests]
            wanted = len(self._running) + len(self._starting)
            self._record_tick(paid_replicas=wanted + len(self._draining))

            if self._serve_policy is None:
                desired = self._ask_our_policy(wanted)
            else:
                desired = self._ask_serve_policy(self._serve_policy)
            replicas = self._delays.apply(desired, wanted, self._clock.now)
            replicas = min(max(replicas, _MIN_REPLICAS), self._scenario.max_replicas)
            self._resize(wanted, replicas)
            self._refresh_router()

    def _record_tick(self, paid_replicas: int) -> None:
        self._run.gpu_hours += paid_replicas * self._scenario.gpus * TICK_SECONDS / 3600
        sample = FleetSample(self._clock.now, paid_replicas, self._tally.finished, self._tally.missed)
        self._run.timeline.append(sample)

    def _ask_our_policy(self, wanted: int) -> int:
        scaling = decide(
            loads=self._measure_replicas(),
            running=len(self._running),
            wanted=wanted,
            bounds=(_MIN_REPLICAS, self._scenario.max_replicas),
            attainment=self._scenario.slo.attainment,
            now=self._clock.now,
            memory=self._scaling_state,
        )
        self._scaling_state = scaling.memory
        return scaling.replicas

    def _ask_serve_policy(self, policy: RequestCount) -> int:
        earlier_ticks = len(self._run.timeline) - 1
        if earlier_ticks % _TICKS_BETWEEN_SPEEDS == 0:
            self._measure_replicas()
        ongoing = sum(backlog.requests for backlog in self._backlogs.values())
        return policy.desired(ongoing, self._clock.now)

    def _measure_replicas(self) -> list[Load]:
        """Have every running replica measure itself, and return the reports of those that have one."""
        reports = [replica.measure(self._measuring_rng) for replica in self._running.values()]
        return [load for load in reports if load is not None]

    def _resize(self, before: int, after: int) -> None:
        """Start or stop replicas, and let those that have finished starting serve."""
        now = self._clock.now
        for _ in range(before, after):
            self._starting.append(now + self._scenario.startup_seconds)
        for _ in range(after, before):
            self._remove_newest_replica()
        while self._starting and self._starting[0] <= now:
            self._starting.popleft()
            self._add_replica()

    def _add_replica(self) -> None:
        name = str(next(self._replica_numbers))
        replica = _MeteredReplica(self._clock, self._scenario, self._tally)
        self._running[name] = replica
        self._backlogs[name] = replica.backlog

    def _remove_newest_replica(self) -> None:
        """Cancel a start if there is one, and otherwise let a running replica drain."""
        if self._starting:
            self._starting.pop()
            return
        name, replica = self._running.popitem()
        del self._backlogs[name]
        self._draining.append(replica)

    def _refresh_router(self) -> None:
        """Update what the router knows of the pool, as the gateway does each time that it polls."""
        names = list(self._backlogs)
        self._shuffled_names = self._routing_rng.sample(names, len(names))
        self._usual_speed = usual_speed(self._backlogs.values())
