"""Derive the parts of a fleet's `Scenario` from sweeps and arrivals, for `rivals.py` to run."""

from collections.abc import Sequence

import numpy as np

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.capacity import capacity
from foredraft.cluster.simulation.fleet import FleetRun, Scenario
from foredraft.cluster.simulation.replica import Costs, Request
from foredraft.cluster.simulation.rivals import compare_policies
from foredraft.cluster.simulation.sweeps import Point, Sweep
from foredraft.cluster.simulation.traffic import Arrivals

_STRETCH_SECONDS = 180  # over which the need for replicas is averaged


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

    `compare_policies` gives the fixed fleet as well.
    """
    outcome = compare_policies(scenario, requests, full_batch)
    return outcome.acceptance_aware, outcome.search
