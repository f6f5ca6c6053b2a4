"""A pool of simulated targets, under Foredraft's scaling policy, under Serve's default, or of a fixed size.

Two processes share the clock. One admits and routes each request as it arrives, as the gateway does. The
other wakes every tick, as Serve's controller does, to gather the replicas' reports and resize the pool.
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

from foredraft.cluster.config import Limits, Slo
from foredraft.cluster.policies.capacity import Load
from foredraft.cluster.policies.routing import Backlog, candidates, route, usual_speed
from foredraft.cluster.policies.scaling import Patience, ScalingState, decide
from foredraft.cluster.policies.shortfall import Shortfall
from foredraft.cluster.simulation.metered import MeteredReplica
from foredraft.cluster.simulation.replica import Costs, Request
from foredraft.cluster.simulation.serve import Delays, RequestCount, damped
from foredraft.cluster.simulation.sweeps import Point

TICK_SECONDS = 2  # between reports, as in a deployment
# Under the other policies only the router needs the replicas' measurements, and speeds change slowly.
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
    min_replicas: int = 1
    max_hold: float | None = None
    scaling_factor: float = 1  # the share of each change that Serve's default policy asks for
    limits: Limits = field(default_factory=Limits)  # the gateway's queue, and its wait for a target

    def fixed_at(self, replicas: int) -> "Scenario":
        """Return this scenario with a pool of one size, which runs from the start."""
        return replace(self, first_replicas=replicas, min_replicas=replicas, max_replicas=replicas)


class FleetSample(NamedTuple):
    """The pool at one tick."""

    seconds: float
    replicas: int  # including those that are starting or draining
    finished: int  # requests so far, with those that were refused
    missed: int  # those of them that missed the SLO


@dataclass
class FleetRun:
    """What a pool cost and how well it served, under one scaling policy."""

    gpu_hours: float = 0  # including those of replicas that were starting or draining
    slo_attainment: float = 0  # of all requests; a refused one has missed
    target_ongoing_requests: float | None = None  # the setting of Serve's policy, or None under another
    timeline: list[FleetSample] = field(default_factory=list)
    refused: int = 0
    shortfall: Shortfall | None = None  # what Foredraft's policy last said keeps the pool from its SLO

    @property
    def most_replicas(self) -> int:
        return max(sample.replicas for sample in self.timeline)


def simulate_fleet(
    scenario: Scenario, requests: list[Request], request_count: float | None = None
) -> FleetRun:
    """Serve the requests on a pool.

    The pool scales by Foredraft's policy. Given a `request_count`, it scales by Serve's default policy with
    that as its `target_ongoing_requests`.
    """
    fleet = Fleet(scenario, request_count)
    gc.freeze()  # The collector would otherwise scan every request again and again.
    return fleet.serve(requests)


class Fleet:
    """One run of the simulation: the replicas, their gateway and their autoscaler."""

    replica_class = MeteredReplica

    def __init__(self, scenario: Scenario, request_count: float | None = None) -> None:
        self._scenario = scenario
        self._clock = simpy.Environment()
        self._run = FleetRun(target_ongoing_requests=request_count)
        self._routing_rng = random.Random(scenario.seed)
        self._measuring_rng = np.random.default_rng(scenario.seed)

        self._finished = 0
        self._missed = 0
        self._admitted = 0  # the requests that are in the gateway now
        self._untold_refusals = 0  # which go to a target with the next request
        self._without_target: deque[Request] = deque()  # those that wait for a pool at zero

        self._serve_policy = RequestCount(request_count) if request_count else None
        self._scaling_state = ScalingState()
        self._delays = Delays(scenario.upscale_delay, scenario.downscale_delay)

        self._replica_numbers = itertools.count()
        self._starting: deque[float] = deque()  # the time at which each will be ready
        self._running: dict[str, MeteredReplica] = {}
        self._backlogs: dict[str, Backlog] = {}  # of the running replicas
        self._draining: list[MeteredReplica] = []
        for _ in range(scenario.first_replicas):
            self._add_replica()
        self._refresh_router()

    def serve(self, requests: list[Request]) -> FleetRun:
        """Run until every request has finished or been refused."""
        self._clock.process(self._admit_arrivals(requests))
        autoscaler = self._clock.process(self._autoscale(len(requests)))
        self._clock.run(until=autoscaler)
        self._run.slo_attainment = 1 - self._missed / self._finished
        self._run.shortfall = self._scaling_state.shortfall
        return self._run

    def _admit_arrivals(self, requests: list[Request]) -> ProcessGenerator:
        scenario = self._scenario
        for request in requests:
            yield self._clock.timeout(max(request.arrived - self._clock.now, 0))
            places = len(self._running) * scenario.costs.max_batch
            if self._admitted >= scenario.limits.room(places):
                self._untold_refusals += bool(self._running)
                self._count_refused()
                continue
            self._admitted += 1
            if self._running:
                self._route(request)
            else:
                self._without_target.append(request)

    def _route(self, request: Request) -> None:
        chosen = route(
            backlogs=self._backlogs,
            names=candidates(self._shuffled_names, self._routing_rng.random()),
            usual=self._usual_speed,
            prompt_tokens=request.prompt_tokens,
            max_tokens=math.inf,
            cached={},
        )
        replica = self._running[chosen.replica]
        replica.meter.total.arrive(self._untold_refusals)
        self._untold_refusals = 0
        replica.submit(request)

    def _serve_those_without_target(self) -> None:
        """Refuse the requests that have waited too long for a target, and route the others if one is up."""
        waiting = self._without_target
        while waiting and self._clock.now - waiting[0].arrived > self._scenario.limits.target_wait_s:
            waiting.popleft()
            self._admitted -= 1
            self._count_refused()
        while waiting and self._running:
            self._route(waiting.popleft())

    def _count_refused(self) -> None:
        self._run.refused += 1
        self._finished += 1
        self._missed += 1

    def _count_finished(self, missed: bool) -> None:
        self._admitted -= 1
        self._finished += 1
        self._missed += missed

    def _autoscale(self, total_requests: int) -> ProcessGenerator:
        scenario = self._scenario
        while self._finished < total_requests:
            yield self._clock.timeout(TICK_SECONDS)
            self._draining = [replica for replica in self._draining if replica.backlog.requests]
            wanted = len(self._running) + len(self._starting)
            self._record_tick(paid_replicas=wanted + len(self._draining))

            desired = self._ask_policy(wanted)
            if self._without_target:  # Serve wakes a pool at zero at once, whatever its policy.
                replicas = max(wanted, 1)
            else:
                replicas = self._delays.apply(desired, wanted, self._clock.now)
            replicas = min(max(replicas, scenario.min_replicas), scenario.max_replicas)
            self._resize(wanted, replicas)
            self._refresh_router()
            self._serve_those_without_target()

    def _record_tick(self, paid_replicas: int) -> None:
        self._run.gpu_hours += paid_replicas * self._scenario.gpus * TICK_SECONDS / 3600
        self._run.timeline.append(FleetSample(self._clock.now, paid_replicas, self._finished, self._missed))

    def _ask_policy(self, wanted: int) -> int:
        scenario = self._scenario
        if self._serve_policy is None and scenario.min_replicas < scenario.max_replicas:
            return self._ask_our_policy(wanted)
        earlier_ticks = len(self._run.timeline) - 1
        if earlier_ticks % _TICKS_BETWEEN_SPEEDS == 0:
            self._measure_replicas()
        if self._serve_policy is None:
            return wanted
        ongoing = sum(backlog.requests for backlog in self._backlogs.values())
        desired = self._serve_policy.fraction(ongoing, self._clock.now)
        return damped(desired, len(self._running), scenario.scaling_factor)

    def _ask_our_policy(self, wanted: int) -> int:
        scenario = self._scenario
        scaling = decide(
            loads=self._measure_replicas(),
            running=len(self._running),
            wanted=wanted,
            bounds=(scenario.min_replicas, scenario.max_replicas),
            attainment=scenario.slo.attainment,
            now=self._clock.now,
            memory=self._scaling_state,
            patience=Patience(scenario.downscale_delay, scenario.max_hold),
        )
        self._scaling_state = scaling.memory
        return scaling.replicas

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
        replica = self.replica_class(self._clock, self._scenario, self._count_finished)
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
