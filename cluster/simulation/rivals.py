"""Run a scenario under Foredraft's scaling policy, and under its two rivals at their best, in hindsight."""

import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from statistics import fmean

import cloudpickle

from foredraft.cluster.simulation.fleet import FleetRun, Scenario, simulate_fleet
from foredraft.cluster.simulation.replica import Request

_DAMPING = 0.3  # as Serve's scaling factors, without which its policy swings between too few and too many
_LONG_DOWNSCALE_DELAY = 600  # Serve's own default
_PRECISION = 1.03  # to which `target_ongoing_requests` is sought
# The ends of its range, and its first try, as shares of a replica's batch at its capacity.
_FIRST_SETTING = 0.5
_LEAST_SETTING = 1 / 48
_MOST_SETTING = 1.5

# These are set only in the worker process, which is sent them once.
_worker_scenario: Scenario
_worker_requests: list[Request]


@dataclass(frozen=True)
class FleetComparison:
    """The runs of all three policies."""

    acceptance_aware: FleetRun  # Foredraft's policy
    search: list[FleetRun]  # Serve's default, at each `target_ongoing_requests` tried, the best first
    serves_scenario: Scenario  # with the delay and the scaling factor that those runs had
    fixed: FleetRun  # the smallest fixed fleet that attains what Foredraft's policy does
    fixed_at_goal: FleetRun  # the same, but it need not attain more than the SLO asks

    @property
    def request_count(self) -> FleetRun:
        """The run of Serve's default at its best setting."""
        return self.search[0]

    @property
    def by_policy(self) -> dict[str, FleetRun]:
        """The runs that are compared, under the names that reports give them."""
        return {
            "acceptance_aware": self.acceptance_aware,
            "request_count": self.request_count,
            "fixed": self.fixed,
        }


def compare_policies(scenario: Scenario, requests: list[Request], full_batch: int) -> FleetComparison:
    """Run Foredraft's policy, and then find the cheapest setting of each rival that does as well.

    Serve's policy has only to attain the SLO's goal, or as much as Foredraft's if that is less. `full_batch`
    is a replica's batch size at its capacity, around which its settings are sought. A rival that cannot do
    as well within the pool's bounds gets the setting that attains most.
    """
    inputs = cloudpickle.dumps((scenario, requests))  # Plain pickle cannot send a scenario's closures.
    # A fork of a process that has used Ray crashes when it collects Ray's objects, so the worker is spawned.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_start_worker, initargs=(inputs,)) as worker:
        ours = simulate_fleet(scenario, requests)
        goal = min(scenario.slo.attainment, ours.slo_attainment)
        pending_search = worker.submit(_search_in_worker, full_batch, goal)

        fixed_runs: dict[int, FleetRun] = {}

        def attainment_of(replicas: int) -> float:
            if replicas not in fixed_runs:
                fixed_runs[replicas] = simulate_fleet(scenario.fixed_at(replicas), requests)
            return fixed_runs[replicas].slo_attainment

        guess = round(fmean(sample.replicas for sample in ours.timeline))
        most = scenario.max_replicas
        at_goal = fewest_replicas(lambda count: attainment_of(count) >= goal, guess, most)
        as_ours = fewest_replicas(lambda count: attainment_of(count) >= ours.slo_attainment, at_goal, most)
        search, downscale_delay, scaling_factor = pending_search.result()

    serves_scenario = replace(scenario, downscale_delay=downscale_delay, scaling_factor=scaling_factor)
    return FleetComparison(ours, search, serves_scenario, fixed_runs[as_ours], fixed_runs[at_goal])


def fewest_replicas(is_enough: Callable[[int], bool], guess: int, most: int) -> int:
    """Return the fewest replicas that are enough, or `most` if none are. More are taken never to do worse.

    Each try is a whole simulation, so the search takes growing steps from the guess, and then bisects.
    """
    too_few = 0
    enough = most + 1
    count = min(max(guess, 1), most)
    step = max(count // 16, 1)
    while enough - too_few > 1:
        if is_enough(count):
            enough = count
        else:
            too_few = count
        if enough > most:
            count = min(count + step, most)
        elif too_few == 0:
            count = max(count - step, 1)
        else:
            count = (too_few + enough) // 2
        step *= 2
    return min(enough, most)


def _start_worker(inputs: bytes) -> None:
    global _worker_scenario, _worker_requests
    _worker_scenario, _worker_requests = cloudpickle.loads(inputs)


def _search_in_worker(full_batch: int, goal: float) -> tuple[list[FleetRun], float, float]:
    """Tune Serve's policy. Return its runs, the best first, under the delay and the factor that did best."""

    def rank(run: FleetRun) -> tuple[float, float]:
        return -min(run.slo_attainment, goal), run.gpu_hours

    delay = _worker_scenario.downscale_delay
    manners = dict.fromkeys([(delay, _DAMPING), (delay, 1), (max(delay, _LONG_DOWNSCALE_DELAY), 1)])
    searches: list[tuple[list[FleetRun], float, float]] = []
    to_beat = math.inf
    for downscale_delay, factor in manners:
        scenario = replace(_worker_scenario, downscale_delay=downscale_delay, scaling_factor=factor)
        runs = sorted(_search_settings(scenario, full_batch, goal, to_beat), key=rank)
        searches.append((runs, downscale_delay, factor))
        if runs[0].slo_attainment >= goal:
            to_beat = min(to_beat, runs[0].gpu_hours)
    return min(searches, key=lambda search: rank(search[0][0]))


def _search_settings(scenario: Scenario, full_batch: int, goal: float, to_beat: float) -> list[FleetRun]:
    """Bisect for the largest `target_ongoing_requests` that attains the goal, and return every run tried.

    A larger setting costs less and attains less. So the search ends at one that misses the goal and still
    costs more than the GPU-hours `to_beat`.
    """
    low = _LEAST_SETTING * full_batch
    high = _MOST_SETTING * full_batch
    setting = _FIRST_SETTING * full_batch
    runs = []
    while high / low > _PRECISION:
        run = simulate_fleet(scenario, _worker_requests, setting)
        runs.append(run)
        if run.slo_attainment >= goal:
            low = setting
        elif run.gpu_hours >= to_beat:
            break
        else:
            high = setting
        setting = float(f"{(low * high) ** 0.5:.3g}")
    return runs
