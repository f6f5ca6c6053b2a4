"""How many replicas a pool needs. Serve, or the simulator, then applies its bounds and delays.

Every replica reports its load as a share of its own capacity (`capacity.py`), so the sum is the pool's demand
in replicas. The policy keeps a history of that (`history.py`), and every half minute it

1. learns from it how many requests miss the SLO at each utilisation (`misses.py`), and
2. replays it to find the cheapest rule that would have kept the SLO (`rules.py`).

Each decision applies that rule to the demand. This file has what a rule does not cover: queues, idleness,
missing reports, stalled replicas, and an SLO that cannot be met.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np

from foredraft.cluster.policies.capacity import DRAIN_SECONDS, Load
from foredraft.cluster.policies.history import History, PoolSample
from foredraft.cluster.policies.misses import MissCurve, fit_curve, planned_share
from foredraft.cluster.policies.rules import FIRST_HEADROOM, PoolTerms, Readings, Rule, choose_rule
from foredraft.cluster.policies.shortfall import Shortfall, find_shortfall

_PLANNING_SECONDS = 30  # between two choices of the rule
_LEAST_HISTORY_SECONDS = 60  # that is worth replaying
_LONGEST_STARTUP_SECONDS = 900  # A replica that took longer was waiting for a GPU to come free.
_FIRST_MISSES = 0.02  # about the share that the first headroom is meant for
_MOST_LASTING_MISSES = 0.1  # the share that demand which lasts may be left to cause
_MOST_BUSY_SHARE = 0.95  # of what replicas could serve with full batches

# These are in start-ups, since that is what a wrong guess costs.
_WATCHING_STARTUPS = 3  # of history, until which the policy frees no replica
_IDLE_STARTUPS = 5  # for which a pool keeps its replicas, after traffic or a peak that never came back before
_HOLDING_STARTUPS = 15  # for which a peak may be held, unless the config says otherwise
_GAP_MARGIN = 1.5  # An idle pool also waits for this many times the longest gap that it has seen.
# A burst is over before even a quick start has ended, so for bursts a start-up counts as at least this long.
_LEAST_STARTUP_FOR_BURSTS = 120


@dataclass(frozen=True)
class Patience:
    """How long a pool keeps replicas that it does not need at the moment, in seconds."""

    downscale_delay: float = 0  # Serve's
    max_hold: float | None = None  # the policy's own; None leaves it to the start-up time

    def longest_hold(self, startup_seconds: float) -> float:
        return _HOLDING_STARTUPS * startup_seconds if self.max_hold is None else self.max_hold


@dataclass(frozen=True)
class Starts:
    """How long the pool's last growth took, which includes finding a node and fetching the weights."""

    seconds: float = 0
    is_at_rest: bool = False  # it has been seen with every replica that it wants, and has not grown since
    asked_at: float | None = None  # of the growth that is being timed
    running_then: int = 0

    def after(self, running: int, wanted: int, now: float) -> "Starts":
        """Return what is known once the pool has been seen with these counts."""
        if self.asked_at is not None and running > self.running_then:
            took = now - self.asked_at
            seconds = took if 0 <= took <= _LONGEST_STARTUP_SECONDS else self.seconds
            return Starts(seconds, is_at_rest=wanted <= running)
        if wanted <= running:
            return Starts(self.seconds, is_at_rest=True)
        if self.is_at_rest:
            return Starts(self.seconds, asked_at=now, running_then=running)
        return self


@dataclass(frozen=True)
class ScalingState:
    """What one decision hands to the next. The first three fields only tell callers what it saw."""

    at: float | None = None  # when it was made
    level: float = 0  # the demand that the pool is sized for, in replicas
    trend: float = 0  # how fast the demand has changed over the last minutes, in replicas a second
    headroom: float = FIRST_HEADROOM
    recent_share: float = 1
    follows_trend: bool = False
    curve: MissCurve = field(default_factory=MissCurve)
    history: History = field(default_factory=History)
    starts: Starts = field(default_factory=Starts)
    planned_at: float = -math.inf
    busy_at: float = -math.inf  # when there last was demand
    shortfall: Shortfall | None = None

    @property
    def rule(self) -> Rule:
        return Rule(self.headroom, self.recent_share, self.follows_trend)


@dataclass(frozen=True)
class Scaling:
    """A number of replicas, the reason for it, and the state to pass to the next decision."""

    replicas: int
    reason: str
    memory: ScalingState


def resumed(
    memory: ScalingState, history: History, rule: Rule, startup_seconds: float, busy_at: float
) -> ScalingState:
    """Return the state of a new policy, once it has been told what the pool's earlier policy had learnt."""
    return replace(
        memory,
        history=history.followed_by(memory.history),
        headroom=rule.headroom,
        recent_share=rule.recent_share,
        follows_trend=rule.follows_trend,
        starts=replace(memory.starts, seconds=startup_seconds),
        planned_at=-math.inf,
        busy_at=memory.busy_at if memory.history.demand.any() else busy_at,
    )


def decide(
    loads: Sequence[Load],
    running: int,
    wanted: int,
    bounds: tuple[int, int],
    attainment: float,
    now: float,
    memory: ScalingState,
    stalled: int = 0,
    patience: Patience | None = None,
) -> Scaling:
    """Return how many replicas a pool should have.

    `wanted` is the decision that is in force. More than that may be `running`, since a replica on a draining
    node serves on until its successor has started. `stalled` of them take no requests, and `loads` are the
    fresh reports of the others. `bounds` are the pool's minimum and maximum, and `attainment` is the share of
    requests that should meet the SLO.
    """
    patience = patience or Patience()
    memory = replace(memory, at=now, starts=memory.starts.after(running, wanted, now))
    if not stalled:
        return _decide_for_serving(loads, running, wanted, bounds, attainment, now, memory, patience)

    _, max_replicas = bounds
    serving = _decide_for_serving(
        # The requests that a stall has delayed say nothing of what the pool's utilisation costs.
        loads=[replace(load, finished=0, missed=0, too_long=0, too_slow=0) for load in loads],
        running=running - stalled,
        wanted=max(wanted - stalled, 1),
        bounds=(1, max_replicas),  # the requests of the stalled need somewhere to go
        attainment=attainment,
        now=now,
        memory=memory,
        patience=patience,
    )
    # The pool does not shrink meanwhile, since Serve might stop a replica that serves.
    replicas = min(max(serving.replicas + stalled, wanted), max_replicas)
    reason = f"{serving.reason}, and {stalled} stalled" if running > stalled else "every replica is stalled"
    return Scaling(replicas, reason, serving.memory)


def _decide_for_serving(
    loads: Sequence[Load],
    running: int,
    wanted: int,
    bounds: tuple[int, int],
    attainment: float,
    now: float,
    memory: ScalingState,
    patience: Patience,
) -> Scaling:
    min_replicas, max_replicas = bounds
    if not running and not wanted:
        return Scaling(min_replicas, "idle", _remember(memory, Load(), running, now))
    if not loads or len(loads) < running / 2:
        return Scaling(wanted, f"holding: {len(loads)} of {running} replicas have fresh statistics", memory)

    # The replicas that have not reported are taken to be like those that have. One that runs beyond the
    # wanted number only takes over another's requests, and brings none of its own.
    pool = _add_up(loads, times=max(min(running, wanted) / len(loads), 1))
    all_have_reported = len(loads) >= running
    memory = _remember(memory, pool, running, now)
    terms = _terms(pool, bounds, memory, patience)
    is_idle = not pool.demand + pool.queued and all_have_reported
    if is_idle and now - memory.busy_at >= _idle_seconds(memory.history, terms):
        return Scaling(min_replicas, "idle", replace(memory, level=0, shortfall=None))

    history = _expected_again(memory.history, terms, patience)
    if not 0 <= now - memory.planned_at < _PLANNING_SECONDS:
        memory = _plan(memory, history, terms, attainment, now)

    readings = Readings(np.append(history.demand[:-1], pool.demand), history.weights, terms)
    level = float(readings.level(memory.rule, terms.hold_seconds)[-1])
    needed, reason = _need(memory.rule, level, pool, float(readings.to_keep_up[-1]), terms)
    replicas = max(math.ceil(needed), 1)

    is_watching = memory.history.seconds < min(_WATCHING_STARTUPS * terms.startup_seconds, terms.longest_hold)
    if replicas < wanted and (is_watching or not all_have_reported):
        replicas = wanted
        reason += ", but it has seen too little to free any"
    if pool.most_useful and replicas > pool.most_useful:
        replicas = max(round(pool.most_useful), 1)
        reason += f", but only {replicas} can be used"
    replicas = min(max(replicas, min_replicas), max_replicas)
    return Scaling(replicas, reason, replace(memory, level=level, trend=float(readings.trend[-1])))


def _add_up(loads: Sequence[Load], times: float) -> Load:
    """Return `times` the load of these replicas, with their longest start-up time and their mean reach."""
    sums = {each.name: sum([getattr(load, each.name) for load in loads]) for each in fields(Load)}
    return replace(
        Load(**{name: times * total for name, total in sums.items()}),
        startup_seconds=max([load.startup_seconds for load in loads]),
        reach=sums["reach"] / len(loads),
    )


def _remember(memory: ScalingState, pool: Load, running: int, now: float) -> ScalingState:
    if pool.demand + pool.queued or not memory.history.seconds:  # a new policy cannot know it was idle
        memory = replace(memory, busy_at=now)
    if not memory.history.is_due(now):
        return memory
    sample = PoolSample(pool.demand, running, pool.finished, pool.missed, pool.too_long, pool.too_slow)
    return replace(memory, history=memory.history.plus(sample, now))


def _terms(pool: Load, bounds: tuple[int, int], memory: ScalingState, patience: Patience) -> PoolTerms:
    min_replicas, max_replicas = bounds
    startup_seconds = min(max(pool.startup_seconds, memory.starts.seconds), _LONGEST_STARTUP_SECONDS)
    most_for_the_slo = 1 / memory.curve.headroom_for(_MOST_LASTING_MISSES)
    return PoolTerms(
        min_replicas=min_replicas,
        max_replicas=max_replicas,
        startup_seconds=startup_seconds,
        downscale_delay=patience.downscale_delay,
        longest_hold=patience.longest_hold(startup_seconds),
        most_utilisation=min(most_for_the_slo, _MOST_BUSY_SHARE * max(pool.reach, 1)),
    )


def _idle_seconds(history: History, terms: PoolTerms) -> float:
    """Return how long an idle pool waits for its traffic to come back, before it goes to its minimum."""
    seconds = max(_IDLE_STARTUPS * terms.startup_seconds, _GAP_MARGIN * history.longest_gap_seconds())
    return min(seconds, terms.longest_hold)


def _expected_again(history: History, terms: PoolTerms, patience: Patience) -> History:
    """Return the history without the demand that is not expected to come back."""
    startup_seconds = max(terms.startup_seconds, _LEAST_STARTUP_FOR_BURSTS)
    least_wait = _IDLE_STARTUPS * startup_seconds
    most_wait = patience.longest_hold(startup_seconds)
    recurring_peaks = history.settled().without_lone_peak(over_for=terms.hold_seconds)
    return recurring_peaks.still_recurring(least_wait, most_wait)


def _plan(
    memory: ScalingState, replayed: History, terms: PoolTerms, attainment: float, now: float
) -> ScalingState:
    """Learn from the history, and choose the rule anew by the part of it that is to be `replayed`."""
    history = memory.history
    curve = fit_curve(history.settled())
    if replayed.seconds < _LEAST_HISTORY_SECONDS or not replayed.demand.any():
        correction = curve.headroom_for(_FIRST_MISSES) / MissCurve().headroom_for(_FIRST_MISSES)
        rule = Rule(headroom=FIRST_HEADROOM * correction)
    else:
        planned = planned_share(history, curve, attainment)
        rule = choose_rule(replayed, curve, planned, terms, memory.rule)
    return replace(
        memory,
        recent_share=rule.recent_share,
        follows_trend=rule.follows_trend,
        headroom=rule.headroom,
        curve=curve,
        planned_at=now,
        shortfall=find_shortfall(history, curve, attainment, terms.max_replicas),
    )


def _need(rule: Rule, level: float, pool: Load, lasting_need: float, terms: PoolTerms) -> tuple[float, str]:
    """Return the replicas that the rule asks for, or that lasting demand and the queue do, and why."""
    opening = f"demand is {pool.demand:.2f} replicas' capacity"
    # A new replica can only help with what is left of a queue once it has started.
    queued = pool.queued * DRAIN_SECONDS / max(terms.startup_seconds, DRAIN_SECONDS)
    to_keep_up = lasting_need + queued
    if to_keep_up > rule.headroom * level:
        return to_keep_up, f"{opening}, and it takes {to_keep_up:.2f} to keep up and drain the queue"
    reason = f"{opening}; the pool is sized for {level:.2f}, {rule.basis}, x{rule.headroom:.2f} of headroom"
    return rule.headroom * level, reason
