"""Which outcomes of a round a drafter should draft for while the target verifies, and how many."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

Candidates = dict[int, float]  # for one position: the drafter's likeliest tokens, and its probabilities

CANDIDATES = 8  # at each position
LARGEST_BATCH = 32  # in a larger one, some request nearly always misses
_FAN_OUTS = (1, 2, 3, 6, 9, 12, 18, 24, 36, 48, 72, 96, 144, 192, 288, 384, 512)  # few shapes, so they recur
_LEAST_CHANCE = 0.002  # of an outcome that is worth a row
_LEAST_BATCH_CHANCE = 0.05  # that every request hits, since a target waits for its last miss
_USABLE = 0.9  # of the idle time


class Outcome(NamedTuple):
    accepted: int
    token: int  # the target's own


class HitRates:
    """How often the target takes a token, against how likely the drafter thought it.

    A greedy target takes the drafter's favourite more often than the drafter expects, and a hot one less.
    """

    _KEEP, _TRUST = 0.998, 2.0

    def __init__(self) -> None:
        self._bins: dict[tuple[bool, int], list[float]] = defaultdict(lambda: [0.0, 0.0])  # taken, expected

    def observe(self, candidates: Candidates, taken: int) -> None:
        for rank, (token, probability) in enumerate(candidates.items()):
            counts = self._bin(rank, probability)
            counts[:] = counts[0] * self._KEEP + (token == taken), counts[1] * self._KEEP + probability

    def chances(self, candidates: Candidates) -> Candidates:
        chances = {}
        for rank, (token, probability) in enumerate(candidates.items()):
            taken, expected = self._bin(rank, probability)
            chances[token] = probability * (taken + self._TRUST) / (expected + self._TRUST)
        total = max(sum(chances.values()), 1)
        return {token: chance / total for token, chance in chances.items()}

    def _bin(self, rank: int, probability: float) -> list[float]:
        return self._bins[rank == 0, int(-math.log2(max(probability, 2**-8)))]


def likely_outcomes(proposal: Sequence[int], chances: Sequence[Candidates]) -> list[tuple[float, Outcome]]:
    """The likeliest first. `chances` has an entry for each draft, and one for the token after them all."""
    outcomes, reached = [], 1.0
    for accepted, (draft, position) in enumerate(zip([*proposal, None], chances, strict=True)):
        outcomes += [
            (reached * p, Outcome(accepted, token)) for token, p in position.items() if token != draft
        ]
        reached *= 0 if draft is None else position.get(draft, 0)
    return sorted((each for each in outcomes if each[0] >= _LEAST_CHANCE), reverse=True)


def choose(requests: Sequence[Sequence[tuple[float, Outcome]]], most: int) -> list[tuple[int, Outcome]]:
    """Up to `most` outcomes, each with its request's index, so that all requests are likeliest to hit."""
    most = max((size for size in _FAN_OUTS if size <= min(most, sum(map(len, requests)))), default=0)
    covered, chosen = [0.0] * len(requests), list[tuple[int, Outcome]]()
    heap = [(-math.inf, index, 0) for index, outcomes in enumerate(requests) if outcomes]
    while len(chosen) < most:
        _, index, rank = heapq.heappop(heap)
        chance, outcome = requests[index][rank]
        chosen.append((index, outcome))
        covered[index] += chance
        if rank + 1 < len(requests[index]):
            heapq.heappush(heap, (-requests[index][rank + 1][0] / covered[index], index, rank + 1))
    return chosen if math.prod(covered) >= _LEAST_BATCH_CHANCE else []


def follow(estimate: float | None, seconds: float) -> float:
    """A running estimate of a time that is now and then far longer: quick to fall and slow to rise."""
    return seconds if estimate is None else min(seconds, 0.7 * estimate + 0.3 * min(seconds, 2 * estimate))


def _nudge(estimate: float, seconds: float) -> float:
    """A shape's first use, or a stall, may make one pass many times slower."""
    return 0.7 * estimate + 0.3 * min(seconds, 1.5 * estimate)


class GuessCost:
    """In steps of ordinary drafting, whose own time is known from the passes that answer targets."""

    def __init__(self) -> None:
        self._step: float | None = None  # seconds
        self._survey, self._outcome = 2.0, 0.15
        self._largest = 3  # it only ever doubles what it has timed

    def observe_answer(self, length: int, seconds: float) -> None:
        self._step = follow(self._step, seconds / length)

    def observe_survey(self, seconds: float) -> None:
        self._survey = _nudge(self._survey, seconds / (self._step or seconds))

    def observe_drafting(self, outcomes: int, length: int, seconds: float) -> None:
        steps = seconds / (self._step or seconds) / length
        self._outcome = _nudge(self._outcome, max(steps - 1, steps / 10) / outcomes)
        self._largest = max(self._largest, outcomes)

    def observe_unused_idle_time(self) -> None:
        """Without this, one slow spell would end the guessing for good."""
        self._survey, self._outcome = max(0.99 * self._survey, 1), max(0.99 * self._outcome, 1e-4)

    def affordable(self, idle: float, length: int, surveyed: bool) -> int:
        """How many outcomes can be drafted for within `idle` seconds."""
        steps = _USABLE * idle / (self._step or math.inf) - (0 if surveyed else self._survey)
        return int(min(max(steps / length - 1, 0) / self._outcome, 2 * self._largest))
