"""Compare Foredraft's scaling policy with Serve's default at its best setting.

The first functions derive the parts of a fleet's `Scenario` from sweeps and arrivals. `compare` then runs
that scenario under both policies.
"""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor

import cloudpickle
import numpy as np

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.capacity import capacity
from foredraft.cluster.simulation.fleet import FleetRun, Scenario, simulate_fleet
from foredraft.cluster.simulation.replica import Costs, Request
from foredraft.cluster.simulation.sweeps import Point, Sweep
from foredraft.cluster.simulation.traffic import Arrivals

_STRETCH_SECONDS = 180  # over which the need for replicas is averaged
_SEARCH_STEPS = 4  # Each keeps a third of the range.
_WORKERS = 3  # one for Foredraft's run, and one for each of the two runs of a search step

# These are set only in a worker process, which is sent them once for all of its runs.
_worker_scenario: Scenario
_worker_requests: list[Request]


def best_proposal(sweep: Sweep) -> int:
    """Return the fastest proposal length that drafts at all."""
    drafting_lengths = [length for length in sweep.points if length != 0]
    return max(drafting_lengths, key=lambda length: sweep.points[length].tokens_per_second)


def median_sweep(sweeps: Sequence[Sweep]) -> Sweep:
    """Return the sweep whose best speed-up over plain decoding is the median."""

    def speed_up(sweep: Sweep) -> float:
        return sweep.points[best_proposal(sweep)].tokens_per_second / sweep.points[0].tokens_per_second

    return sorted(sweeps, key=speed_up)[len(sweeps) // 2]


def extremes(sweeps: Sequence[Sweep], length: int) -> tuple[Point, Point]:
    """Return the points with the highest and the lowest acceptance that any sweep saw at this length."""
    points = [sweep.points[length] for sweep in sweeps if length in sweep.points]
    points.sort(key=lambda point: point.tokens)
    return points[-1], points[0]


def costs_of(sweep: Sweep, batch: int, fixed_share: float, prefill_speed: float, max_batch: int) -> Costs:
    """Return a target's costs at every batch size, from a sweep that timed only the size `batch`.

    `fixed_share` of the sweep's round is taken to be the same for any batch, and the rest to grow with it.
    Prefill is taken to run at `prefill_speed` times the throughput of plain decoding.
    """
    measured_seconds = sweep.points[best_proposal(sweep)].round_seconds(batch)

    def round_seconds(size: int) -> float:
        return measured_seconds * (fixed_share + (1 - fixed_share) * size / batch)

    prefill_tokens_per_second = prefill_speed * sweep.points[0].tokens_per_second
    return Costs(round_seconds, prefill_token_seconds=1 / prefill_tokens_per_second, max_batch=max_batch)


def replica_capacity(costs: Costs, workload: Point, arrivals: Arrivals, slo: Slo) -> tuple[float, int]:
    """Return the mean requests a second that one replica serves within the SLO, and its batch size then."""
    sizes = range(1, costs.max_batch + 1)
    round_seconds = np.array([costs.round_seconds(size) for size in sizes])  # [batches]
    output_tokens = max(float(arrivals.output_tokens.mean()), 1)
    found = capacity(
        batches=np.array(sizes, dtype=np.float64),
        pace=round_seconds / workload.tokens,
        prefill_seconds=float(arrivals.prompt_tokens.mean()) * costs.prefill_token_seconds,
        output_tokens=output_tokens,
        slo=slo,
    )
    return found.tokens_per_second / output_tokens, found.batch


def replicas_needed(requests: Sequence[Request], capacities: tuple[float, float]) -> list[float]:
    """Return the replicas that each stretch of three minutes needs.

    `capacities` are the requests a second that one replica serves of each workload.
    """
    stretch_seconds = min(_STRETCH_SECONDS, max(requests[-1].arrived, 1))
    stretches = [int(request.arrived // stretch_seconds) for request in requests]
    replica_seconds = [1 / capacities[request.workload] for request in requests]
    return list(np.bincount(stretches, weights=replica_seconds) / stretch_seconds)


def compare(scenario: Scenario, requests: list[Request], full_batch: int) -> tuple[FleetRun, list[FleetRun]]:
    """Return the run of Foredraft's policy, and the runs of Serve's at several settings, the best first.

    The best is the cheapest that attains the SLO's goal, or as much as Foredraft does if that is less.
    `full_batch` is a replica's batch size at its capacity, around which the settings are sought.
    """
    inputs = cloudpickle.dumps((scenario, requests))  # Plain pickle cannot send a scenario's closures.
    # A fork of a process that has used Ray crashes when it collects Ray's objects, so workers are spawned.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(_WORKERS, context, initializer=_start_worker, initargs=(inputs,)) as workers:
        our_pending_run = workers.submit(_run_in_worker, None)
        serve_runs = _search_request_counts(workers, full_batch, scenario.slo.attainment)
        our_run = our_pending_run.result()

    goal = min(scenario.slo.attainment, our_run.slo_attainment)
    serve_runs.sort(key=lambda run: (-min(run.slo_attainment, goal), run.gpu_hours))
    return our_run, serve_runs


def _search_request_counts(workers: Executor, full_batch: int, goal: float) -> list[FleetRun]:
    """Search for the largest `target_ongoing_requests` that attains the goal, and return every run tried.

    A larger setting costs less and attains less. Each step runs the two settings that cut the range into
    thirds on a logarithmic scale, and keeps the third in which the attainment falls below the goal.
    """
    low = full_batch / 24
    high = full_batch * 1.5
    runs = []
    for _ in range(_SEARCH_STEPS):
        low, lower_cut, upper_cut, high = map(_to_three_digits, np.geomspace(low, high, 4))
        lower_run, upper_run = workers.map(_run_in_worker, [lower_cut, upper_cut])
        runs += [lower_run, upper_run]
        if upper_run.slo_attainment >= goal:
            low = upper_cut
        elif lower_run.slo_attainment >= goal:
            low = lower_cut
            high = upper_cut
        else:
            high = lower_cut
    return runs


def _to_three_digits(value: float) -> float:
    return float(f"{value:.3g}")


def _start_worker(inputs: bytes) -> None:
    global _worker_scenario, _worker_requests
    _worker_scenario, _worker_requests = cloudpickle.loads(inputs)


def _run_in_worker(request_count: float | None) -> FleetRun:
    return simulate_fleet(_worker_scenario, _worker_requests, request_count)
