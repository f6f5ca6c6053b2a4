"""An autoscaled pool of simulated targets. Only the scaling policy differs between runs."""

import gc
import itertools
import math
import random
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import simpy

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.capacity import Load, LoadMeter
from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.policies.routing import Backlog, candidates, route, usual_speed
from foredraft.cluster.policies.scaling import ScalingState, decide
from foredraft.cluster.simulation.replica import Costs, Replica, Request
from foredraft.cluster.simulation.serve import Delays, RequestCount
from foredraft.cluster.simulation.sweeps import Point

TICK_SECONDS = 2  # between reports, as in a deployment


@dataclass(frozen=True)
class Scenario:
    costs: Costs
    workloads: tuple[Point, Point]  # the easy one and the hard one
    slo: Slo
    first_replicas: int
    max_replicas: int
    gpus: int  # of a replica
    startup_seconds: float
    upscale_delay: float
    downscale_delay: float
    noise: float
    seed: int


@dataclass
class FleetRun:
    gpu_hours: float = 0  # starting and draining replicas count
    slo_attainment: float = 0
    target_ongoing_requests: float | None = None
    timeline: list[tuple[float, int, int, int]] = field(
        default_factory=list
    )  # time, replicas, finished, missed


class _Target(Replica):
    """Measures itself as a real one does, from sampled acceptances and noisy round times."""

    def __init__(self, fleet: "_Fleet") -> None:
        scenario = self._scenario = fleet.scenario
        super().__init__(fleet.clock, scenario.costs, fleet.on_finish)
        self._length = len(scenario.workloads[0].survival)
        self._controller = LengthController((0, self._length), scenario.costs.max_batch, fixed=self._length)
        self.meter = LoadMeter(self._controller, scenario.slo, fleet.clock.now)

    def measure(self, now: float, rng: np.random.Generator) -> Load | None:
        scenario, total = self._scenario, self.meter.total
        if batch := len(self.decoding):
            hard, seconds = (
                sum(request.workload for request in self.decoding),
                scenario.costs.round_seconds(batch),
            )
            rounds = max(
                round(TICK_SECONDS / seconds / 2), 1
            )  # those that the tick held, beside its prefills
            parts = zip(scenario.workloads, (batch - hard, hard), strict=True)
            accepted = np.concatenate([point.sample(rng, count * rounds) for point, count in parts]).tolist()
            seconds *= max(rng.normal(1, scenario.noise / rounds**0.5), 0.01)
            self._controller.observe(batch, self._length, accepted, seconds, rounds)
        total.committed, total.prefills, total.prefill_tokens = (
            self.committed,
            self.prefills,
            self.prefill_tokens,
        )
        total.prefill_seconds = self.prefill_tokens * scenario.costs.prefill_token_seconds
        load = self.meter.measure(
            now, self.backlog.requests, max(self.backlog.requests - scenario.costs.max_batch, 0)
        )
        self.backlog.speed = self.meter.speed
        return load and replace(load, startup_seconds=scenario.startup_seconds)


class _Fleet:
    def __init__(self, scenario: Scenario, request_count: float | None) -> None:
        self.scenario, self.clock = scenario, simpy.Environment()
        self.run = FleetRun(target_ongoing_requests=request_count)
        self.finished = self.missed = 0
        self._random = random.Random(scenario.seed)
        self._numbers = map(str, itertools.count())
        self._running: dict[str, _Target] = {}
        self._backlogs: dict[str, Backlog] = {}
        self._starting: list[float] = []  # when each will be ready
        self._draining: list[_Target] = []
        for _ in range(scenario.first_replicas):
            self._add()
        self._look()

    def arrive(self, requests: list[Request]) -> Generator[Any, None, None]:
        for request in requests:
            yield self.clock.timeout(max(request.arrived - self.clock.now, 0))
            names = candidates(self._names, self._random.random())
            target = self._running[
                route(self._backlogs, names, self._usual, request.prompt_tokens, math.inf, {}).replica
            ]
            target.meter.total.arrived += 1
            target.submit(request)

    def on_finish(self, target: Any, request: Request) -> None:
        ttft, decoding = request.first_token - request.arrived, request.finished - request.first_token
        missed = not self.scenario.slo.is_met(ttft, decoding, request.output_tokens)
        self.finished, self.missed = self.finished + 1, self.missed + missed
        target.meter.total.finish(request.output_tokens, missed)

    def scale(self, requests: int) -> Generator[Any, None, None]:
        scenario, clock, memory = self.scenario, self.clock, ScalingState()
        rng, bounds = np.random.default_rng(scenario.seed), (1, scenario.max_replicas)
        delays, target = (
            Delays(scenario.upscale_delay, scenario.downscale_delay),
            self.run.target_ongoing_requests,
        )
        default = target and RequestCount(target)
        while self.finished < requests:
            yield clock.timeout(TICK_SECONDS)
            self._draining = [target for target in self._draining if target.backlog.requests]
            wanted = len(self._running) + len(self._starting)
            self.run.gpu_hours += (wanted + len(self._draining)) * scenario.gpus * TICK_SECONDS / 3600
            self.run.timeline.append((clock.now, wanted + len(self._draining), self.finished, self.missed))
            # Under Serve's policy only the router reads these, and its speeds change slowly.
            due = not default or len(self.run.timeline) % 8 == 1
            loads = [
                load for target in self._running.values() if due and (load := target.measure(clock.now, rng))
            ]
            if default:
                desired = default.desired(sum(each.requests for each in self._backlogs.values()), clock.now)
            else:
                scaling = decide(
                    loads, len(self._running), wanted, bounds, scenario.slo.attainment, clock.now, memory
                )
                desired, memory = scaling.replicas, scaling.memory
            self._resize(min(max(delays.apply(desired, wanted, clock.now), bounds[0]), bounds[1]) - wanted)

    def _resize(self, change: int) -> None:
        self._starting += [self.clock.now + self.scenario.startup_seconds] * change
        for _ in range(-change):
            if self._starting:
                self._starting.pop()
            else:
                self._draining.append(self._running.popitem()[1])
                self._backlogs.popitem()
        while self._starting and self._starting[0] <= self.clock.now:
            del self._starting[0]
            self._add()
        self._look()

    def _look(self) -> None:
        self._names = self._random.sample(list(self._backlogs), len(self._backlogs))
        self._usual = usual_speed(self._backlogs.values())

    def _add(self) -> None:
        self._running[name := next(self._numbers)] = target = _Target(self)
        self._backlogs[name] = target.backlog


def simulate_fleet(
    scenario: Scenario, requests: list[Request], request_count: float | None = None
) -> FleetRun:
    """With Foredraft's policy, or with Serve's default at this `target_ongoing_requests`."""
    fleet = _Fleet(scenario, request_count)
    gc.freeze()  # else the collector scans every request again and again
    fleet.clock.process(fleet.arrive(requests))
    fleet.clock.run(fleet.clock.process(fleet.scale(len(requests))))
    fleet.run.slo_attainment = 1 - fleet.missed / fleet.finished
    return fleet.run
