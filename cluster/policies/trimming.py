"""Learn how far proposals are trimmed, where each request has its own length. See `cluster/prices.py`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foredraft.cluster.policies.acceptance import Floats

_HALF_LIFE_ROUNDS = 100
_PRIOR_WEIGHT = 4
_PASSES = 2  # the place of passes among the three counts
_FIRST_CHANCE_PRIOR = 0.7
_FIRST_DRAFTS_REMEMBERED = 200
# Without rounds to go by, each position is accepted as much less often than the last as first drafts are
# right. It is verified, and drafted, a little more often than that.
_PRIOR_EXCESS = np.array([0, 0.05, 0.2])


class MeanRound(NamedTuple):
    """A request's mean round. Each of these is [batches, lengths]."""

    tokens: Floats  # that it commits
    width: Floats
    passes: Floats  # of the drafter


class TrimmedRounds:
    """An estimate of the mean round where the proposal length is only a cap.

    How far proposals are trimmed depends on the batch size, so each doubling of that has counts of its own.
    They fade quickly, towards a prior that follows the drafter's first drafts, verified or not. So a good
    drafter is tried again where it was given up.
    """

    def __init__(self, lengths: Sequence[int], max_batch: int) -> None:
        self._lengths = list(lengths)
        doublings = doubling_of(max_batch) + 1
        # The trials that a position was open to, and those in which it was accepted, verified and drafted.
        self._trials = np.zeros((doublings, max(lengths)))
        self._counts = np.zeros((3, doublings, max(lengths)))
        self._first_drafts = 0.0
        self._right_first_drafts = 0.0

    def observe_first_drafts(self, are_right: Sequence[bool]) -> None:
        """Learn from one round's first drafts."""
        decay = (1 - 1 / _FIRST_DRAFTS_REMEMBERED) ** len(are_right)
        self._first_drafts = self._first_drafts * decay + len(are_right)
        self._right_first_drafts = self._right_first_drafts * decay + sum(are_right)

    def observe(
        self, batch: int, length: int, accepted: Sequence[int], proposed: Sequence[int], passes: int
    ) -> None:
        """Learn from a round, given the accepted and verified drafts of each of the drafter's proposals."""
        doubling = min(doubling_of(batch), len(self._trials) - 1)
        decay = 0.5 ** (1 / _HALF_LIFE_ROUNDS)
        self._trials[doubling] *= decay
        self._counts[:, doubling] *= decay
        if not length or not accepted:
            return
        reaches = np.array([accepted, proposed, [passes] * len(accepted)])  # [3, trials]
        self._trials[doubling, :length] += len(accepted)
        self._counts[:, doubling, :length] += (reaches[:, :, None] > np.arange(length)).sum(axis=1)

    def estimate(self, batches: Sequence[float]) -> MeanRound:
        """Return the mean round at each of these batch sizes and each length."""
        doublings = [min(doubling_of(batch), len(self._trials) - 1) for batch in batches]
        trials = self._trials[doublings]  # [batches, positions]
        counts = self._counts[:, doublings]  # [3, batches, positions]
        right = self._right_first_drafts + _PRIOR_WEIGHT * _FIRST_CHANCE_PRIOR
        prior_ratios = np.minimum(right / (self._first_drafts + _PRIOR_WEIGHT) + _PRIOR_EXCESS, 1)
        share = np.ones((3, len(doublings)))
        totals = [np.zeros_like(share)]
        for position in range(trials.shape[1]):
            prior = share * prior_ratios[:, None]
            seen = (counts[:, :, position] + _PRIOR_WEIGHT * prior) / (trials[:, position] + _PRIOR_WEIGHT)
            share = np.minimum(seen, share)
            if position == 0:
                share[_PASSES] = 1  # the first always runs
            totals.append(totals[-1] + share)
        accepted, width, passes = np.stack(totals, axis=2)[:, :, self._lengths]
        return MeanRound(1 + accepted, width, passes)


def doubling_of(batch: float) -> int:
    """Return the exponent of the power of two that is nearest to a batch size."""
    return round(math.log2(batch))
