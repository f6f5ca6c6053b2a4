"""How many replicas a pool needs. Serve, or the simulator, then applies its bounds and delays.

Every replica reports its load as a share of its own capacity (`capacity.py`), so the sum is the pool's demand
in replicas. The pool then needs

    (demand + growth) x headroom + queue

- *Growth* is how much the demand is expected to rise before a new replica could serve.
- *Headroom* makes up for a wrong estimate of capacity. It rises while too many requests miss the SLO, and
  falls while fewer do than it allows.
- *Queue* is what it would take to drain the waiting requests.

A stalled replica has a place in the pool and serves nothing, so the pool needs one more for each.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from foredraft.cluster.policies.capacity import Load

_MEMORY_STARTUPS = 5  # Demand is remembered for this many start-ups, since that is what a wrong guess costs.
_SPARE_TO_SHRINK = 0.03  # A replica is given up only if the rest would have this share to spare.
_LEAST_QUEUE_SHOWN = 0.005  # A smaller one would read as 0.00 in the reason.

_FIRST_HEADROOM = 1.2
_LEAST_HEADROOM = 1.0
_MOST_HEADROOM = 2.0
_HEADROOM_RATE = 0.0005  # its relative change in a second, for each unit by which the attainment is off
_LONGEST_HEADROOM_STEP_SECONDS = 60  # so that one report after a long gap does not count for all of the gap


@dataclass(frozen=True)
class ScalingState:
    """What one decision hands to the next."""

    at: float | None = None  # when it was made
    level: float = 0  # the moving average of the demand, in replicas
    trend: float = 0  # how fast that changes, in replicas a second
    headroom: float = _FIRST_HEADROOM


@dataclass(frozen=True)
class Scaling:
    """A number of replicas, the reason for it, and the state to pass to the next decision."""

    replicas: int
    reason: str
    memory: ScalingState


def decide(
    loads: Sequence[Load],
    running: int,
    wanted: int,
    bounds: tuple[int, int],
    attainment: float,
    now: float,
    memory: ScalingState,
    stalled: int = 0,
) -> Scaling:
    """Return how many replicas a pool should have.

    `wanted` is the decision that is in force. More than that may be `running`, since a replica on a draining
    node serves on until its successor has started. `stalled` of them take no requests, and `loads` are the
    fresh reports of the others. `bounds` are the pool's minimum and maximum, and `attainment` is the share of
    requests that should meet the SLO.
    """
    if not stalled:
        return _decide_for_serving(loads, running, wanted, bounds, attainment, now, memory)

    _, max_replicas = bounds
    serving = _decide_for_serving(
        loads=loads,
        running=running - stalled,
        wanted=max(wanted - stalled, 1),
        bounds=(1, max_replicas),  # the requests of the stalled need somewhere to go
        attainment=attainment,
        now=now,
        memory=memory,
    )
    # The pool does not shrink meanwhile, since Serve might stop a replica that serves.
    replicas = min(max(serving.replicas + stalled, wanted), max_replicas)
    reason = f"{serving.reason}, and {stalled} stalled" if running > stalled else "every replica is stalled"
    # The requests that a stall has delayed say nothing against the headroom.
    return Scaling(replicas, reason, replace(serving.memory, headroom=memory.headroom))


def _decide_for_serving(
    loads: Sequence[Load],
    running: int,
    wanted: int,
    bounds: tuple[int, int],
    attainment: float,
    now: float,
    memory: ScalingState,
) -> Scaling:
    min_replicas, max_replicas = bounds
    if not running and not wanted:
        return Scaling(min_replicas, "idle", memory)
    if not loads or len(loads) < running / 2:
        return Scaling(wanted, f"holding: {len(loads)} of {running} replicas have fresh statistics", memory)

    reported = _add_up(loads)
    all_have_reported = len(loads) >= running
    # The replicas that have not reported are taken to be like those that have. One that runs beyond the
    # wanted number only takes over another's requests, and brings none of its own.
    extrapolation = max(min(running, wanted) / len(loads), 1)
    demand = extrapolation * max(reported.offered, reported.served)
    queued = extrapolation * reported.queued
    if demand + queued == 0 and all_have_reported:
        return Scaling(min_replicas, "idle", ScalingState(now, headroom=memory.headroom))

    # Misses while replicas are on their way, or with no room for more, say nothing against the headroom.
    may_rise = running >= wanted and wanted < max_replicas
    may_fall = wanted > min_replicas
    headroom = _learn_headroom(memory, reported, attainment, now, may_rise=may_rise, may_fall=may_fall)
    level, trend = _smooth_demand(memory, demand, reported.startup_seconds, now)

    demand = max(demand, level)  # A dip may be over before a replica could be had back.
    growth = min(max(trend, 0) * reported.startup_seconds, demand / 2)
    needed = (demand + growth) * headroom + queued
    reason = (
        f"demand is {demand:.2f} replicas' capacity, +{growth:.2f} of growth, x{headroom:.2f} of headroom"
    )
    if queued >= _LEAST_QUEUE_SHOWN:
        reason += f", +{queued:.2f} for the queue"

    replicas = _whole_replicas(needed, wanted, may_shrink=all_have_reported)
    most_useful = extrapolation * reported.most_useful
    if most_useful:
        if replicas > most_useful:
            reason += f", but only {round(most_useful)} can be used"
        replicas = min(replicas, max(round(most_useful), 1))
    replicas = min(max(replicas, min_replicas), max_replicas)
    return Scaling(replicas, reason, ScalingState(at=now, level=level, trend=trend, headroom=headroom))


def _add_up(loads: Sequence[Load]) -> Load:
    """Return the load of these replicas together, with the longest of their start-up times."""
    return Load(
        offered=sum([load.offered for load in loads]),
        served=sum([load.served for load in loads]),
        queued=sum([load.queued for load in loads]),
        finished=sum([load.finished for load in loads]),
        missed=sum([load.missed for load in loads]),
        startup_seconds=max([load.startup_seconds for load in loads]),
        most_useful=sum([load.most_useful for load in loads]),
    )


def _smooth_demand(
    memory: ScalingState, demand: float, startup_seconds: float, now: float
) -> tuple[float, float]:
    """Return the new level and trend, which are exponential moving averages over a few start-up times."""
    if memory.at is None or not memory.level:
        return demand, 0
    horizon = _MEMORY_STARTUPS * max(startup_seconds, 1)
    elapsed = max(now - memory.at, 0)
    weight = min(elapsed / horizon, 1)
    # On a steady ramp the level lags by one horizon, so its distance from the demand gives the slope.
    slope = (demand - memory.level) / horizon
    level = memory.level + (demand - memory.level) * weight
    trend = memory.trend + (slope - memory.trend) * weight
    return level, trend


def _learn_headroom(
    memory: ScalingState, reported: Load, attainment: float, now: float, *, may_rise: bool, may_fall: bool
) -> float:
    """Return the headroom, moved by how many more or fewer requests missed the SLO than it allows."""
    if memory.at is None or not reported.finished:
        return memory.headroom
    missed_share = min(reported.missed / reported.finished, 1)
    excess = missed_share - (1 - attainment)
    may_move = may_rise if excess > 0 else may_fall
    headroom = memory.headroom
    if may_move:
        elapsed = min(max(now - memory.at, 0), _LONGEST_HEADROOM_STEP_SECONDS)
        headroom *= math.exp(_HEADROOM_RATE * excess * elapsed)
    return min(max(headroom, _LEAST_HEADROOM), _MOST_HEADROOM)


def _whole_replicas(needed: float, wanted: int, *, may_shrink: bool) -> int:
    """Round the need up. The pool grows at once, but shrinks only with a margin, so that it does not flap."""
    replicas = math.ceil(needed)
    if replicas >= wanted:
        return replicas
    if not may_shrink:
        return wanted
    return min(math.ceil(needed * (1 + _SPARE_TO_SHRINK)), wanted)
