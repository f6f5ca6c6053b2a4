"""Build a fleet's scenario from sweeps and arrivals, and tune Serve's default policy on it."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import cloudpickle
import numpy as np

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.capacity import capacity
from foredraft.cluster.simulation.fleet import FleetRun, Scenario, simulate_fleet
from foredraft.cluster.simulation.replica import Costs, Request
from foredraft.cluster.simulation.sweeps import Point, Sweep
from foredraft.cluster.simulation.traffic import Arrivals

_SEARCH_STEPS = 4  # each keeps a third of the range
_GIVEN: list[Any] = []  # in a worker: the scenario and its requests, which are sent once


def best_proposal(sweep: Sweep) -> int:
    """The fastest length that drafts at all."""
    return max(filter(None, sweep.points), key=lambda length: sweep.points[length].tokens_per_second)


def median_sweep(sweeps: Sequence[Sweep]) -> Sweep:
    """By its best speed-up."""

    def speed_up(sweep: Sweep) -> float:
        return sweep.points[best_proposal(sweep)].tokens_per_second / sweep.points[0].tokens_per_second

    return sorted(sweeps, key=speed_up)[len(sweeps) // 2]


def extremes(sweeps: Sequence[Sweep], length: int) -> tuple[Point, Point]:
    """The highest and the lowest acceptance that any sweep saw at this length."""
    points = sorted(
        (sweep.points[length] for sweep in sweeps if length in sweep.points), key=lambda p: p.tokens
    )
    return points[-1], points[0]


def costs_of(sweep: Sweep, batch: int, fixed_share: float, prefill_speed: float, max_batch: int) -> Costs:
    """A sweep times one batch size. `fixed_share` of that round is taken to be the same for any batch."""
    seconds = sweep.points[best_proposal(sweep)].round_seconds(batch)
    prefill = 1 / (prefill_speed * sweep.points[0].tokens_per_second)
    return Costs(lambda size: seconds * (fixed_share + (1 - fixed_share) * size / batch), prefill, max_batch)


def replica_capacity(costs: Costs, workload: Point, arrivals: Arrivals, slo: Slo) -> tuple[float, int]:
    """Mean requests a second within the SLO, and the batch size at that rate."""
    batches, output = np.arange(1.0, costs.max_batch + 1), max(float(arrivals.output_tokens.mean()), 1)
    pace = np.array([costs.round_seconds(int(size)) for size in batches]) / workload.tokens
    found = capacity(
        batches, pace, float(arrivals.prompt_tokens.mean()) * costs.prefill_token_seconds, output, slo
    )
    return found.tokens_per_second / output, found.batch


def replicas_needed(requests: Sequence[Request], capacities: tuple[float, float]) -> list[float]:
    """In each stretch of three minutes, given a replica's requests a second on each workload."""
    seconds = min(180, max(requests[-1].arrived, 1))
    stretches = [int(request.arrived // seconds) for request in requests]
    return list(np.bincount(stretches, [1 / capacities[request.workload] for request in requests]) / seconds)


def compare(scenario: Scenario, requests: list[Request], full_batch: int) -> tuple[FleetRun, list[FleetRun]]:
    """Foredraft's run, and those of the search for `target_ongoing_requests`, the best first.

    The best is the cheapest that attains the SLO's goal, or as much as Foredraft does if that is less.
    """
    runs, goal = list[FleetRun](), scenario.slo.attainment
    low, high = full_batch / 24, full_batch * 1.5
    given = cloudpickle.dumps((scenario, requests))  # a scenario holds closures
    # Not forks: one of a process that has used Ray crashes when it collects Ray's objects.
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn"), _keep, (given,)) as pool:
        pending = pool.submit(_run, None)
        for _ in range(_SEARCH_STEPS):
            edges = [float(f"{edge:.3g}") for edge in np.geomspace(low, high, 4)]
            runs += (tried := list(pool.map(_run, edges[1:3])))
            third = max(
                (index for index, run in enumerate(tried, 1) if run.slo_attainment >= goal), default=0
            )
            low, high = edges[third : third + 2]
        ours = pending.result()
    goal = min(goal, ours.slo_attainment)
    return ours, sorted(runs, key=lambda run: (-min(run.slo_attainment, goal), run.gpu_hours))


def _keep(given: bytes) -> None:
    _GIVEN[:] = cloudpickle.loads(given)


def _run(request_count: float | None) -> FleetRun:
    scenario, requests = _GIVEN
    return simulate_fleet(scenario, requests, request_count)
