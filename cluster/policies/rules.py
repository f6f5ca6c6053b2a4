"""Choose how a pool follows its demand, by replaying its history under about 150 simple rules.

A rule sizes the pool as `headroom x level`. The level blends two things:

- the *recent* demand, as it is now or as it is heading, at its highest over the last start-up or so;
- the *typical* demand, which is what the mean request of the history has met.

Following the recent demand suits a day's cycle. Keeping to the typical demand is nearly a fixed fleet, which
suits bursts that are over before a replica could start. The replay charges each rule for its start-ups, and
for the requests that arrive during them. So the cheapest rule within the SLO is sized for whatever it cannot
react to in time.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.policies.history import (
    SAMPLE_SECONDS,
    History,
    earlier,
    moving_mean,
    typical_demand,
    windows,
)
from foredraft.cluster.policies.misses import MissCurve

FIRST_HEADROOM = 1.2

# The rules that are tried: the recent demand's share, whether its trend is followed, and the most margin over
# the headroom of a steady demand. A wide margin on the recent demand would only magnify its swings.
_SHAPES = (
    (1.0, False, 1.3),
    (1.0, True, 1.3),
    (0.7, False, 1.4),
    (0.7, True, 1.4),
    (0.4, False, 1.6),
    (0.4, True, 1.6),
    (0.0, False, 2.5),
)
_MARGINS = 1.02 ** np.arange(47)
_MOST_UNNEEDED_MARGINS = 4  # the steps by which a margin may pass the least that would have done the same
_REPLAYED_SAMPLES = 240  # at most, spread over the history

_MEAN_SECONDS = 40  # of the recent demand
_LATEST_SHARE = 0.92  # of the very latest demand, below which the recent one never lags
_LEAST_TREND_SECONDS = 240  # over which a trend is measured, unless a start-up takes longer
_MOST_GROWTH = 0.5  # that is forecast from it, as a share of the demand
_LASTING_SECONDS = 120
_CLIMBING_MINUTES = 2

# A short history has not shown all that the demand can do. So the replay takes each sample to be uncertain by
# a share, and by a part of the rule's own errors. Both fade as the history grows past so many start-ups.
_FIRST_DOUBT = 0.2
_DOUBT_BY_SPREAD = 0.5
_DOUBTING_STARTUPS = 4
_BACKWARD_WEIGHT = 0.4  # of the history played backwards, in which each fall of the demand is a rise

# One more request in a hundred within the SLO is worth this share of the typical demand, in replicas. So
# replicas are bought for the SLO while they help, and not without end.
_PRICE_OF_A_POINT = 0.3
# What keeping to the typical demand must save, on the gentlest curve and before a cliff. It is slow to follow
# a lasting change, which costs every request on a cliff. Without one, the recent demand is mostly noise.
_GAIN_TO_HOLD = (-0.08, 0.06)
_GAIN_TO_SWITCH = 0.01  # to a rule that differs in more than its headroom


@dataclass(frozen=True)
class Rule:
    """A way to size a pool from its demand."""

    headroom: float = FIRST_HEADROOM
    recent_share: float = 1  # of the level; the rest is the typical demand
    follows_trend: bool = False

    @property
    def basis(self) -> str:
        """What the level is, in words."""
        recent = "the demand expected after a start-up" if self.follows_trend else "the recent demand"
        typical = "the demand that requests have typically met"
        if self.recent_share in (0, 1):
            return recent if self.recent_share else typical
        return f"{self.recent_share:.0%} {recent} and {1 - self.recent_share:.0%} {typical}"


@dataclass(frozen=True)
class PoolTerms:
    """What a rule has to work within."""

    min_replicas: int
    max_replicas: int
    startup_seconds: float
    downscale_delay: float  # Serve's, which lengthens every hold
    longest_hold: float  # the seconds for which past demand may still count
    most_utilisation: float  # that may last for a start-up, whatever the rule

    @property
    def hold_seconds(self) -> float:
        """How long the policy holds a level. With Serve's delay, a replica is then kept for a start-up."""
        return min(max(self.startup_seconds - self.downscale_delay, 0), self.longest_hold)


class Readings:
    """What rules read from a series of demands, of which each has a weight. Every array is [samples]."""

    def __init__(self, demand: Floats, weights: Floats, terms: PoolTerms) -> None:
        self._terms = terms
        self._recent = np.maximum(
            moving_mean(demand, min(_MEAN_SECONDS, terms.startup_seconds)), _LATEST_SHARE * demand
        )

        self.typical = typical_demand(demand, weights)

        trend_seconds = max(terms.startup_seconds, _LEAST_TREND_SECONDS)
        lately = moving_mean(demand, trend_seconds / 2)
        self.trend: Floats = (lately - earlier(lately, trend_seconds)) / trend_seconds

        # Whatever the rule, the pool keeps up with demand that has lasted, and with a climb that has.
        lasting = windows(demand, min(terms.startup_seconds, _LASTING_SECONDS)).min(axis=1)
        by_minute = moving_mean(demand, 60)
        rise = by_minute - earlier(by_minute, 60)
        least_rise = np.min([earlier(rise, 60 * ago) for ago in range(_CLIMBING_MINUTES)], axis=0)
        growth = np.clip(least_rise / 60 * (terms.startup_seconds + _LASTING_SECONDS), 0, lasting)
        self.to_keep_up: Floats = (lasting + growth) / terms.most_utilisation

    def level(self, rule: Rule, hold_seconds: float) -> Floats:
        """Return the demand that a rule sizes the pool for."""
        recent = self._recent
        if rule.follows_trend:
            growth = self.trend * (self._terms.startup_seconds + _MEAN_SECONDS)
            recent = recent + np.clip(growth, -_MOST_GROWTH * recent, _MOST_GROWTH * recent)
        blend = rule.recent_share * recent + (1 - rule.recent_share) * self.typical
        return np.asarray(windows(blend, hold_seconds + SAMPLE_SECONDS).max(axis=1))


def choose_rule(history: History, curve: MissCurve, planned: float, terms: PoolTerms, current: Rule) -> Rule:
    """Return the rule that would have cost least over the history, with no more than `planned` misses."""
    forward = _Replay(history.demand, history.weights, curve, terms)
    backward = _Replay(history.demand[::-1], history.weights[::-1], curve, terms)
    price = 100 * _PRICE_OF_A_POINT * max(forward.readings.typical, 1)  # of missing every request
    # Less than this misses too many even under a steady demand, unless rounding up happens to hide that.
    least_headroom = curve.headroom_for(planned)
    gain_to_hold = float(np.interp(curve.sharpness, (0, 1), _GAIN_TO_HOLD))

    costs: dict[Rule, float] = {}
    for recent_share, follows_trend, most_margin in _SHAPES:
        if recent_share < 1 and not terms.longest_hold:  # The pool may not hold replicas for past demand.
            continue
        rule = Rule(current.headroom, recent_share, follows_trend)
        headrooms = least_headroom * _MARGINS[most_margin >= _MARGINS]
        outcomes = (1 - _BACKWARD_WEIGHT) * forward.of(rule, headrooms)
        outcomes += _BACKWARD_WEIGHT * backward.of(rule, headrooms)
        paid, missed = outcomes  # each [headrooms]
        paid *= 1 + gain_to_hold * (1 - recent_share)
        if rule != current:
            paid *= 1 + _GAIN_TO_SWITCH
        cost = paid + price * np.maximum(missed - planned, 0)
        # In a small pool many headrooms would have done the same, and the middle one is the steadiest.
        cheapest = np.flatnonzero(cost <= cost.min() * (1 + 1e-9))
        best = cheapest[min(len(cheapest) // 2, _MOST_UNNEEDED_MARGINS)]
        costs[replace(rule, headroom=float(headrooms[best]))] = float(cost[best])
    return min(costs, key=costs.__getitem__)


class _Replay:
    """A series of demands, on which rules are tried."""

    def __init__(self, demand: Floats, weights: Floats, curve: MissCurve, terms: PoolTerms) -> None:
        self._terms = terms
        self._curve = curve
        self.readings = Readings(demand, weights, terms)
        stride = math.ceil(len(demand) / _REPLAYED_SAMPLES)
        self._picked = slice(int(demand.argmax()) % stride, None, stride)  # which keeps the peak
        self._demand = demand[self._picked]
        self._weights = weights[self._picked] / weights[self._picked].sum()
        self._request_weights = self._weights * self._demand / (self._weights @ self._demand)

        least = np.clip(np.ceil(self.readings.to_keep_up), max(terms.min_replicas, 1), terms.max_replicas)
        self._least = least[self._picked]
        self._least_serving = self._started(least)

        doubting_seconds = _DOUBTING_STARTUPS * terms.startup_seconds
        self._inexperience = doubting_seconds / (doubting_seconds + len(demand) * SAMPLE_SECONDS)

    def of(self, rule: Rule, headrooms: Floats) -> Floats:
        """Return the mean replicas paid for, and the share of requests missed, as [2, headrooms]."""
        most = self._terms.max_replicas
        level = self.readings.level(rule, self._terms.hold_seconds + self._terms.downscale_delay)
        started_level = self._started(level)  # [picked samples]
        # Both are [headrooms, picked samples].
        paid = np.clip(np.ceil(np.outer(headrooms, level[self._picked])), self._least, most)
        serving = np.clip(np.ceil(np.outer(headrooms, started_level)), self._least_serving, most)
        missed = self._curve.blurred(self._doubt(started_level)).share(self._demand, serving)
        return np.stack([paid @ self._weights, missed @ self._request_weights])

    def _doubt(self, level: Floats) -> float:
        """Return by what share the demand might differ from what it was, under a rule with this level."""
        errors = np.clip(np.log((self._demand + 1e-9) / (level + 1e-9)), -1, 1)
        surprises = np.maximum(errors - self._request_weights @ errors, 0)  # Only more demand does harm.
        spread = math.sqrt(2 * self._request_weights @ surprises**2)
        return _FIRST_DOUBT * self._inexperience + _DOUBT_BY_SPREAD * spread * math.sqrt(self._inexperience)

    def _started(self, asked: Floats) -> Floats:
        """Return, at the picked samples, what has been asked for throughout a start-up, and so is serving."""
        asked_for = windows(asked, self._terms.startup_seconds + 2 * SAMPLE_SECONDS)
        return np.asarray(asked_for[self._picked].min(axis=1))
