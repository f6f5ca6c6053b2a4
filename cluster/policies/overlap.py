"""Which outcomes of a round a drafter should draft for while the target verifies, and how many.

A drafter is idle while its target verifies a proposal. It can spend that time on guessing the round's
*outcome*, which is how many drafts the target accepts and which token it adds, and on drafting the next
proposal for each guess. If the real outcome is among them, that is a *hit*, and the next drafts are ready.

1. One pass of the drafter, the *survey*, finds its likeliest tokens at each position of the proposal.
2. `HitRates` corrects their probabilities by what the target has done so far.
3. `likely_outcomes` ranks each request's outcomes.
4. `GuessCost` says how many outcomes the idle time allows, and `choose` shares those among the requests.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The drafter's likeliest tokens at one position, the likeliest first, each with its probability.
Candidates = dict[int, float]

CANDIDATES = 8  # the tokens that a survey finds at each position
LARGEST_BATCH = 32  # In a larger one, some request nearly always misses.

# The numbers of outcomes that one pass may draft for. They are few, so that the shapes of passes recur.
_FAN_OUTS = (1, 2, 3, 6, 9, 12, 18, 24, 36, 48, 72, 96, 144, 192, 288, 384, 512)
_LEAST_CHANCE = 0.002  # of an outcome that is worth a row
_LEAST_BATCH_CHANCE = 0.05  # that every request hits, since a target waits for its last miss
_USABLE_IDLE_SHARE = 0.9
_NEW_TIMING_WEIGHT = 0.3  # of the latest measurement, in a moving average of times


class Outcome(NamedTuple):
    """How a round ends for one request."""

    accepted: int  # the number of drafts
    token: int  # the target's own, which follows them


@dataclass(slots=True)
class _Tally:
    """How often the target took the candidates of one group, and how often the drafter expected it to."""

    taken: float = 0.0
    expected: float = 0.0


class HitRates:
    """A calibration of the drafter's probabilities, by how often the target really takes such a token.

    A greedy target takes the drafter's favourite more often than the drafter expects, and one that samples at
    a high temperature less often. So candidates are grouped by whether they are the favourite and by their
    probability, in powers of two, and each group learns a factor of its own.
    """

    _DECAY = 0.998  # of a group's tally, with each of its candidates
    _PRIOR_WEIGHT = 2.0  # is added to both sides of a tally, so that its factor starts at 1
    _LEAST_PROBABILITY = 2**-8  # All below this share a group.

    def __init__(self) -> None:
        self._tallies: defaultdict[tuple[bool, int], _Tally] = defaultdict(_Tally)

    def observe(self, candidates: Candidates, taken: int) -> None:
        """Learn from the token that the target took at a position that had these candidates."""
        for rank, (token, probability) in enumerate(candidates.items()):
            tally = self._tally(rank, probability)
            tally.expected = tally.expected * self._DECAY + probability
            tally.taken *= self._DECAY
            if token == taken:
                tally.taken += 1

    def chances(self, candidates: Candidates) -> Candidates:
        """Return the chance that the target takes each candidate. The chances add up to at most 1."""
        chances = {}
        for rank, (token, probability) in enumerate(candidates.items()):
            tally = self._tally(rank, probability)
            taken = tally.taken + self._PRIOR_WEIGHT
            expected = tally.expected + self._PRIOR_WEIGHT
            chances[token] = probability * taken / expected
        total = max(sum(chances.values()), 1)
        return {token: chance / total for token, chance in chances.items()}

    def _tally(self, rank: int, probability: float) -> _Tally:
        is_favourite = rank == 0
        halvings = int(-math.log2(max(probability, self._LEAST_PROBABILITY)))
        return self._tallies[is_favourite, halvings]


def likely_outcomes(proposal: Sequence[int], chances: Sequence[Candidates]) -> list[tuple[float, Outcome]]:
    """Return one request's outcomes that are worth drafting for, each after its chance, the likeliest first.

    `chances` has an entry for each draft of the proposal, and one for the token after them all.
    """
    outcomes = []
    reached = 1.0  # the chance that the target accepts every draft before this position
    drafts = [*proposal, None]
    for accepted, (draft, candidates) in enumerate(zip(drafts, chances, strict=True)):
        # The round ends at this position if the target takes any token but the draft.
        for token, token_chance in candidates.items():
            chance = reached * token_chance
            if token != draft and chance >= _LEAST_CHANCE:
                outcomes.append((chance, Outcome(accepted, token)))
        if draft is not None:
            reached *= candidates.get(draft, 0)
    return sorted(outcomes, reverse=True)


def choose(requests: Sequence[Sequence[tuple[float, Outcome]]], most: int) -> list[tuple[int, Outcome]]:
    """Choose up to `most` outcomes so that all requests are likeliest to hit, or none if that is unlikely.

    `requests` has what `likely_outcomes` returned for each. An outcome comes back after its request's index.

    The chance that all hit is the product of their chances. So each turn goes to the request whose next
    outcome raises its own chance by the largest factor.
    """
    available = sum(map(len, requests))
    most = min(most, available)
    fan_out = max((size for size in _FAN_OUTS if size <= most), default=0)

    chosen: list[tuple[int, Outcome]] = []
    hit_chances = [0.0] * len(requests)
    # A min-heap of (-gain, request, rank of its next outcome). A request's first outcome gains without limit.
    heap = [(-math.inf, request, 0) for request, outcomes in enumerate(requests) if outcomes]
    while len(chosen) < fan_out:
        _, request, rank = heapq.heappop(heap)
        outcomes = requests[request]
        chance, outcome = outcomes[rank]
        chosen.append((request, outcome))
        hit_chances[request] += chance
        if rank + 1 < len(outcomes):
            next_chance, _ = outcomes[rank + 1]
            gain = next_chance / hit_chances[request]
            heapq.heappush(heap, (-gain, request, rank + 1))
    return chosen if math.prod(hit_chances) >= _LEAST_BATCH_CHANCE else []


def track_seconds(estimate: float | None, seconds: float) -> float:
    """Update the estimate of a time that is now and then far longer: it falls at once, and rises slowly."""
    if estimate is None:
        return seconds
    return min(seconds, _capped_average(estimate, seconds, cap=2))


def _capped_average(estimate: float, measured: float, cap: float) -> float:
    """Update a moving average with a measurement, which counts as at most `cap` times the estimate."""
    return (1 - _NEW_TIMING_WEIGHT) * estimate + _NEW_TIMING_WEIGHT * min(measured, cap * estimate)


class GuessCost:
    """An estimate of how long a survey takes, and drafting for some number of outcomes.

    Both are counted in steps of ordinary drafting, whose own time is known from the passes that answer
    targets. Drafting `length` tokens for `n` outcomes takes `length * (1 + n * steps per outcome)` steps.
    """

    _OUTLIER_CAP = 1.5  # A shape's first use, or a stall, may make one pass many times slower.
    _UNUSED_DECAY = 0.99
    _LEAST_SURVEY_STEPS = 1
    _LEAST_STEPS_PER_OUTCOME = 1e-4

    def __init__(self) -> None:
        self._step_seconds: float | None = None
        self._survey_steps = 2.0
        self._steps_per_outcome = 0.15
        self._most_outcomes_timed = 3

    def observe_answer(self, length: int, seconds: float) -> None:
        """Learn from a pass that drafted `length` tokens in answer to a target."""
        self._step_seconds = track_seconds(self._step_seconds, seconds / length)

    def observe_survey(self, seconds: float) -> None:
        """Learn from a survey."""
        self._survey_steps = _capped_average(self._survey_steps, self._in_steps(seconds), self._OUTLIER_CAP)

    def observe_drafting(self, outcomes: int, length: int, seconds: float) -> None:
        """Learn from a pass that drafted `length` tokens for each of some outcomes."""
        steps_per_token = self._in_steps(seconds) / length
        # The outcomes are charged with what a token took beyond one step, and with at least a tenth of it.
        extra_steps = max(steps_per_token - 1, steps_per_token / 10)
        measured = extra_steps / outcomes
        self._steps_per_outcome = _capped_average(self._steps_per_outcome, measured, self._OUTLIER_CAP)
        self._most_outcomes_timed = max(self._most_outcomes_timed, outcomes)

    def observe_unused_idle_time(self) -> None:
        """Lower the estimates a little. Without this, one slow spell would end the guessing for good."""
        self._survey_steps = max(self._UNUSED_DECAY * self._survey_steps, self._LEAST_SURVEY_STEPS)
        self._steps_per_outcome = max(
            self._UNUSED_DECAY * self._steps_per_outcome, self._LEAST_STEPS_PER_OUTCOME
        )

    def affordable(self, idle: float, length: int, surveyed: bool) -> int:
        """Return how many outcomes can be drafted for within `idle` seconds, after a survey if one is due.

        It is never more than twice the most that have been timed.
        """
        if not self._step_seconds:
            return 0
        steps = _USABLE_IDLE_SHARE * idle / self._step_seconds
        if not surveyed:
            steps -= self._survey_steps
        extra_steps = max(steps / length - 1, 0)
        return int(min(extra_steps / self._steps_per_outcome, 2 * self._most_outcomes_timed))

    def _in_steps(self, seconds: float) -> float:
        """Return a time in steps. Until a step has been timed, any time counts as one."""
        return seconds / (self._step_seconds or seconds)
