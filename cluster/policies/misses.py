"""How many requests miss the SLO at each utilisation of a pool, and how many more may.

*Utilisation* is the demand over the replicas that serve it. Capacity is an estimate, and requests differ, so
misses do not begin at exactly 1. Chat has next to none until a cliff, while long prompts delay each other at
any load. One curve covers both:

    share that the load makes miss = 1 / (1 + (knee / utilisation) ^ steepness)

Beside those, a *floor* of requests may miss at any load, such as those whose drafts all fail.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.policies.history import SAMPLE_SECONDS, History, windows

# The prior, under which 2% miss with a headroom of 1.2. Its spreads are those of the logarithms.
_FIRST_KNEE = 1.02
_FIRST_STEEPNESS = 20
_KNEE_SPREAD = 0.25
_STEEPNESS_SPREAD = 0.7
_CLIFF_STEEPNESS = 15
_LEAST_HEADROOM = 1.04  # before a cliff; to look for it past the capacity costs more than it saves
_MOST_HEADROOM = 3
# Requests miss together, so a sample is worth no more than this many independent ones.
_MOST_TRIALS_A_SAMPLE = 10
_OVERLOAD = 1.1
_RELIEF = 0.9  # of an overload's utilisation, below which the pool counts as recovering
_RECOVERY_SECONDS = 120
_ONSET_SECONDS = 30

# The curves that are tried, and the utilisations to which samples are rounded.
_LOG_KNEES = np.log(_FIRST_KNEE) + 0.015 * np.arange(-50, 71)  # from 0.5 to 3
_STEEPNESSES = _FIRST_STEEPNESS * 1.4 ** np.arange(-8, 3)  # from 1.4 to 39
_LOG_UTILISATIONS = 0.02 * np.arange(-100, 51)  # from 0.14 to 2.7

_FLOORS = np.array([0, 0.03, 0.06, 0.1, 0.16, 0.25, 0.4, 0.7])
_SURPRISE_OF_A_FLOOR = 6  # so that it takes misses at several loads to believe in one

# *Surprise* is minus the logarithm of a probability. That of one request is bounded on both sides. A fault
# then does not bend the whole curve, and a calm spell does not move the knee far past any load that was seen.
_MOST_SURPRISE = 7
_LEAST_SURPRISE = 0.01


@functools.cache
def _surprises() -> tuple[Floats, Floats, Floats]:
    """Return the surprise of each curve, and under it that of a miss and of a hit at each utilisation.

    The first is [floors, steepnesses, knees], and the others are [floors, steepnesses, knees, utilisations].
    """
    log_odds = _STEEPNESSES[:, None, None] * (_LOG_UTILISATIONS - _LOG_KNEES[:, None])
    hit_chance = np.multiply.outer(1 - _FLOORS, 1 / (1 + np.exp(log_odds)))
    least_chance = math.exp(-_MOST_SURPRISE)
    of_a_miss = -np.log(np.maximum(1 - hit_chance, least_chance))
    of_a_hit = np.maximum(-np.log(np.maximum(hit_chance, least_chance)), _LEAST_SURPRISE)

    of_steepnesses = 0.5 * (np.log(_STEEPNESSES / _FIRST_STEEPNESS) / _STEEPNESS_SPREAD) ** 2
    of_knees = 0.5 * ((_LOG_KNEES - np.log(_FIRST_KNEE)) / _KNEE_SPREAD) ** 2
    of_a_curve = np.add.outer(_SURPRISE_OF_A_FLOOR * (_FLOORS > 0), np.add.outer(of_steepnesses, of_knees))
    return of_a_curve, of_a_miss.astype(np.float32), of_a_hit.astype(np.float32)


# Of the misses that the SLO allows, the policy plans for this share, plus what it has saved or overspent.
_PLANNED_SHARE = 0.7
_LEAST_PLANNED_SHARE = 0.3
_MOST_PLANNED_SHARE = 1.2
_SETTLING_SECONDS = 1800  # over which savings are spent, and debts repaid
_LEAST_SHARE_LEFT = 0.2  # of the allowed misses, by hopeless requests, for the SLO to be still aimed for


@dataclass(frozen=True)
class MissCurve:
    """The share of requests that miss the SLO, as a function of utilisation."""

    knee: float = _FIRST_KNEE  # the utilisation at which half of them do
    steepness: float = _FIRST_STEEPNESS
    floor: float = 0

    @property
    def sharpness(self) -> float:
        """1 for a cliff, and less the more gently misses grow with the load."""
        return min(self.steepness / _CLIFF_STEEPNESS, 1)

    def share(self, demand: Floats, replicas: Floats) -> Floats:
        """Return the share that the load would make miss, for arrays that broadcast."""
        odds = np.clip(demand / self.knee / np.maximum(replicas, 1), 0.01, 100) ** self.steepness
        return np.asarray(odds / (1 + odds))

    def blurred(self, spread: float) -> "MissCurve":
        """Return about what the curve becomes if the demand's logarithm has this standard deviation."""
        # The curve is the distribution function of a logistic variable, to whose variance this one's adds.
        scale = math.hypot(1 / self.steepness, spread * math.sqrt(3) / math.pi)
        return MissCurve(self.knee, 1 / scale, self.floor)

    def headroom_for(self, share: float) -> float:
        """Return the replicas, for each one of steady demand, at which this share would miss."""
        headroom = float(((1 - share) / share) ** (1 / self.steepness) / self.knee)
        return min(max(headroom, _LEAST_HEADROOM if self.sharpness == 1 else 0), _MOST_HEADROOM)


def fit_curve(history: History) -> MissCurve:
    """Return the likeliest curve, given the prior and how the pool has fared."""
    utilisation = history.demand / np.maximum(history.replicas, 1)
    # After an overload, requests go on missing for a while, whatever the utilisation has fallen to.
    recent_peak = windows(utilisation, _RECOVERY_SECONDS).max(axis=1)
    is_recovering = (recent_peak > _OVERLOAD) & (utilisation < _RELIEF * recent_peak)
    # And as one begins, those that finish were served before it.
    recent_trough = windows(utilisation, _ONSET_SECONDS, before=0).min(axis=1)
    is_beginning = (utilisation > _OVERLOAD) & (recent_trough < 1)
    is_evidence = (history.judged > 0) & (utilisation > 0) & ~is_recovering & ~is_beginning
    if not is_evidence.any():
        return MissCurve()
    weights = history.weights[is_evidence] * SAMPLE_SECONDS
    judged = history.judged[is_evidence]
    missed = history.missed[is_evidence]
    worth = min(_MOST_TRIALS_A_SAMPLE / SAMPLE_SECONDS / max(judged.mean(), 1e-9), 1)  # of one request

    places = np.interp(np.log(utilisation[is_evidence]), _LOG_UTILISATIONS, np.arange(len(_LOG_UTILISATIONS)))
    bins = places.round().astype(int)
    misses = np.bincount(bins, worth * weights * missed, len(_LOG_UTILISATIONS))
    hits = np.bincount(bins, worth * weights * (judged - missed), len(_LOG_UTILISATIONS))

    of_a_curve, of_a_miss, of_a_hit = _surprises()
    surprise = of_a_curve + of_a_miss @ misses.astype(np.float32) + of_a_hit @ hits.astype(np.float32)
    floor, steepness, knee = np.unravel_index(surprise.argmin(), surprise.shape)
    return MissCurve(math.exp(_LOG_KNEES[knee]), float(_STEEPNESSES[steepness]), float(_FLOORS[floor]))


def hopeless_share(history: History, curve: MissCurve) -> float:
    """Return the share of the requests that no fleet would have served within the SLO."""
    total = history.total()
    known = min((total.too_long + total.too_slow) / total.finished, 1) if total.finished else 0
    return known + (1 - known) * curve.floor


def planned_share(history: History, curve: MissCurve, attainment: float) -> float:
    """Return the share of requests that the load may make miss. It is less while the budget is overspent.

    Hopeless requests use up some of what the SLO allows. If they use nearly all, the SLO is applied to the
    others alone, since replicas cannot help the rest.
    """
    allowed = 1 - attainment
    hopeless = hopeless_share(history, curve)
    if allowed - hopeless > _LEAST_SHARE_LEFT * allowed:
        allowed = (allowed - hopeless) / (1 - hopeless)

    weights = history.weights
    requests = float(weights @ history.judged)
    if not requests:
        return _PLANNED_SHARE * allowed
    missed_by_load = (float(weights @ history.missed) / requests - curve.floor) / (1 - curve.floor)
    saved = 1 - missed_by_load / allowed  # as a share of the budget so far
    remembered_seconds = SAMPLE_SECONDS * float(weights.sum())
    share = _PLANNED_SHARE + saved * remembered_seconds / _SETTLING_SECONDS
    share = min(max(share, _LEAST_PLANNED_SHARE), _MOST_PLANNED_SHARE)
    # On a gentle curve the same swing in misses takes a far wider one in replicas, so it is damped.
    return allowed * math.pow(share, curve.sharpness)
