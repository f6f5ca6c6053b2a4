"""How many replicas a pool needs. Serve, or the simulator, then applies its bounds and delays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from foredraft.cluster.policies.capacity import Load

_MEMORY_STARTUPS = 5  # demand is remembered for this many start-ups, since that is what a wrong guess costs
_LEAST_HEADROOM, _FIRST_HEADROOM, _MOST_HEADROOM = 1.0, 1.2, 2.0
_HEADROOM_RATE = 0.0005  # a second, for each unit of the share of requests by which attainment is off
_STAY_ABOVE = 0.03  # a replica is given up only if the rest would have this much to spare


@dataclass(frozen=True)
class ScalingState:
    """What one decision hands to the next."""

    at: float | None = None
    level: float = 0
    trend: float = 0  # replicas a second
    headroom: float = _FIRST_HEADROOM  # learnt: capacity is an estimate, and attainment is the judge of it


@dataclass(frozen=True)
class Scaling:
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
) -> Scaling:
    """`loads` are the fresh reports of the `running` replicas, and `wanted` is the last decision in force."""
    if not running and not wanted:
        return Scaling(bounds[0], "idle", memory)
    if not loads or len(loads) < running / 2:
        return Scaling(wanted, f"holding: {len(loads)} of {running} replicas have fresh statistics", memory)
    unheard = running / len(loads)
    offered, served = sum([load.offered for load in loads]), sum([load.served for load in loads])
    demand, queued = unheard * max(offered, served), unheard * sum([load.queued for load in loads])
    if not demand + queued and unheard <= 1:
        return Scaling(bounds[0], "idle", ScalingState(now, headroom=memory.headroom))
    startup = max([load.startup_seconds for load in loads])
    # Misses while replicas are on their way, or with no room for more, say nothing against the headroom.
    may_rise = running >= wanted < bounds[1]
    headroom = _learn_headroom(memory, loads, attainment, now, wanted > bounds[0], may_rise)
    memory = replace(_follow(memory, demand, _MEMORY_STARTUPS * max(startup, 1), now), headroom=headroom)
    demand = max(demand, memory.level)  # a dip may be over before a replica could be had back
    growth = min(max(memory.trend, 0) * startup, demand / 2)  # by the time that a new replica serves
    needed = (demand + growth) * memory.headroom + queued
    reason = (
        f"demand is {demand:.2f} replicas' capacity, +{growth:.2f} of growth, x{memory.headroom:.2f} of "
        "headroom"
    )
    reason += f", +{queued:.2f} for the queue" * (queued >= 0.005)
    replicas = math.ceil(needed)
    if replicas < wanted:
        replicas = wanted if unheard > 1 else min(math.ceil(needed * (1 + _STAY_ABOVE)), wanted)
    if useful := unheard * sum([load.most_useful for load in loads]):
        reason += f", but only {round(useful)} can be used" * (replicas > useful)
        replicas = min(replicas, max(round(useful), 1))
    return Scaling(min(max(replicas, bounds[0]), bounds[1]), reason, memory)


def _follow(memory: ScalingState, demand: float, horizon: float, now: float) -> ScalingState:
    if memory.at is None or not memory.level:
        return ScalingState(now, demand)
    share, slope = min(max(now - memory.at, 0) / horizon, 1), (demand - memory.level) / horizon
    return ScalingState(
        now, memory.level + (demand - memory.level) * share, memory.trend + (slope - memory.trend) * share
    )


def _learn_headroom(
    memory: ScalingState, loads: Sequence[Load], attainment: float, now: float, may_fall: bool, may_rise: bool
) -> float:
    if memory.at is None or not (finished := sum([load.finished for load in loads])):
        return memory.headroom
    excess = min(sum([load.missed for load in loads]) / finished, 1) - (1 - attainment)
    step = _HEADROOM_RATE * excess * min(max(now - memory.at, 0), 60) * (may_rise if excess > 0 else may_fall)
    return min(max(memory.headroom * math.exp(step), _LEAST_HEADROOM), _MOST_HEADROOM)
