"""Whether a candidate is promoted over the drafter in use, and whether a promoted one is rolled back.

The gate replays held-out replies with both drafters. Probation then checks that result against live traffic,
where a drafter also meets what the replay leaves out: quantisation, long contexts, and later requests.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from foredraft.cluster.versions import FirstDrafts, HeldOutAcceptance

LEAST_HELD_OUT_REQUESTS = 8
_STANDARD_ERRORS = 2
# A drafter below this costs about what it gains, so plain decoding is no worse.
_LEAST_USEFUL_LENGTH = 1.2

# Probation needs so many first drafts from so many requests for a verdict, and ends after the larger number.
_LEAST_LIVE_DRAFTS = 200
_LEAST_LIVE_REQUESTS = 8
_PROBATION_DRAFTS = 2000
_PROBATION_REQUESTS = 32
_PROBATION_SECONDS = 120
# At first a busy fleet's count is only of the openings of replies. Until then, only a fall by half fails it.
_SETTLING_SECONDS = 30
_ALLOWED_FALL = 0.02
# Drafts of one request fare alike. This is about how far a request's own rate lies from the usual one.
_SPREAD_OF_REQUESTS = 0.12
_BROKEN_BELOW = 0.02


@dataclass(frozen=True)
class Replay:
    """How one reply would have been drafted."""

    rounds: int
    accepted: tuple[int, ...]  # how many of the rounds accept each position


def replay(runs: Sequence[int], length: int) -> Replay:
    """Replay a reply. `runs[n]` is how many drafts in a row are right if a round begins at token n."""
    accepted = [0] * length
    rounds = 0
    token = 0
    while token < len(runs):
        for position in range(runs[token]):
            accepted[position] += 1
        rounds += 1
        token += runs[token] + 1
    return Replay(rounds, tuple(accepted))


def acceptance_of(replays: Sequence[Replay]) -> HeldOutAcceptance:
    """Return the totals of these replays."""
    rounds = sum(each.rounds for each in replays)
    by_position = zip(*(each.accepted for each in replays), strict=True)
    survival = [sum(counts) / max(rounds, 1) for counts in by_position]
    return HeldOutAcceptance(requests=len(replays), rounds=rounds, survival=survival)


@dataclass(frozen=True)
class GateDecision:
    """Whether to promote a candidate, and why."""

    promotes: bool
    reason: str


def judge_candidate(candidate: Sequence[Replay], in_use: Sequence[Replay], min_gain: float) -> GateDecision:
    """Compare two drafters' replays of the same held-out requests, in the same order."""
    requests = len(candidate)
    if requests < LEAST_HELD_OUT_REQUESTS:
        return GateDecision(
            False, f"only {requests} of the {LEAST_HELD_OUT_REQUESTS} held-out requests have come"
        )
    new = acceptance_of(candidate).mean_accepted_length
    old = acceptance_of(in_use).mean_accepted_length
    finding = f"a mean accepted length of {new:.2f} against {old:.2f}, on {requests} held-out requests"
    if new < _LEAST_USEFUL_LENGTH:
        return GateDecision(False, f"{finding}, is too little to beat plain decoding")
    if new <= old * (1 + min_gain):
        return GateDecision(False, f"{finding}, is not {min_gain * 100:g}% more")

    rounds_saved = [before.rounds - after.rounds for after, before in zip(candidate, in_use, strict=True)]
    standard_error = statistics.stdev(rounds_saved) / math.sqrt(requests)
    if statistics.fmean(rounds_saved) <= _STANDARD_ERRORS * standard_error:
        return GateDecision(False, f"{finding}, may be chance")
    return GateDecision(True, finding)


class Probation(Enum):
    """How a promoted version stands with live traffic."""

    GOES_ON = "goes on"
    PASSED = "passed"
    FAILED = "failed"


@dataclass(frozen=True)
class LiveDecision:
    """The state of a version's probation, and the reason if it has failed."""

    probation: Probation
    reason: str = ""


def judge_live(live: FirstDrafts, before: FirstDrafts, seconds: float) -> LiveDecision:
    """Compare a version's live first drafts, of so many `seconds`, with those of the version before it."""
    if live.made < _LEAST_LIVE_DRAFTS or live.requests < _LEAST_LIVE_REQUESTS:
        return LiveDecision(Probation.GOES_ON)
    rate = live.right / live.made
    if rate < _BROKEN_BELOW:
        return LiveDecision(Probation.FAILED, f"only {rate:.0%} of its live first drafts were right")
    if before.rate is not None:
        margin = _ALLOWED_FALL + _STANDARD_ERRORS * math.sqrt(_variance(live) + _variance(before))
        if seconds < _SETTLING_SECONDS:
            margin = max(margin, before.rate / 2)
        if rate < before.rate - margin:
            reason = f"{rate:.0%} of its live first drafts were right, against {before.rate:.0%} before it"
            return LiveDecision(Probation.FAILED, reason)
    has_enough = live.made >= _PROBATION_DRAFTS and live.requests >= _PROBATION_REQUESTS
    has_ended = has_enough and seconds >= _PROBATION_SECONDS
    return LiveDecision(Probation.PASSED if has_ended else Probation.GOES_ON)


def baseline(replaced_live: FirstDrafts, replaced_held_out: HeldOutAcceptance) -> FirstDrafts:
    """Return what a version is held to: its predecessor's latest drafts, or if those were few its replay."""
    if replaced_live.made >= _LEAST_LIVE_DRAFTS or not replaced_held_out.rounds:
        return replaced_live
    rounds = replaced_held_out.rounds
    right = rounds * replaced_held_out.survival[0]
    return FirstDrafts(requests=replaced_held_out.requests, made=rounds, right=right)


def with_latest(count: FirstDrafts, latest: FirstDrafts) -> FirstDrafts:
    """Add drafts to a count in which older ones fade, so that it soon follows a change of traffic."""
    total = count.plus(latest)
    if total.requests > _PROBATION_REQUESTS and total.made > _PROBATION_DRAFTS:
        return total.times(max(_PROBATION_REQUESTS / total.requests, _PROBATION_DRAFTS / total.made))
    return total


def _variance(count: FirstDrafts) -> float:
    rate = count.right / count.made
    return rate * (1 - rate) / count.made + _SPREAD_OF_REQUESTS**2 / max(count.requests, 1)
