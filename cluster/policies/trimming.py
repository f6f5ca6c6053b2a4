"""Give each request its own proposal length, by weighing each draft's chance against the time that it takes.

Time is counted in tokens: the *price* of some work is what a request would commit meanwhile at its usual
rate. A draft is worth its price if its *survival*, the probability that it and all before it are accepted, is
more. A round's *width* is the mean number of drafts that it verifies for a request.

On a GPU, vLLM's adaptive verification does the trimming, and only `TrimmedRounds` is used.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft.cluster.policies.acceptance import Floats

_LEAST_SURVIVAL = 0.04  # below this a draft is not verified, even if its row seems to be free
_NEXT_CHANCE = 0.8  # that is expected of a draft which is yet to be made

_HALF_LIFE_ROUNDS = 100
_PRIOR_WEIGHT = 4
_PASSES = 2  # the place of passes among the three counts
_FIRST_CHANCE_PRIOR = 0.7
_FIRST_DRAFTS_REMEMBERED = 200
# Without rounds to go by, each position is accepted as much less often than the last as first drafts are
# right. It is verified, and drafted, a little more often than that.
_PRIOR_EXCESS = np.array([0, 0.05, 0.2])


class Prices(NamedTuple):
    """What work costs each request at one batch size, in tokens."""

    draft_pass: float  # one more pass of the drafter
    row: float  # one more draft to verify, in a round of the usual width
    by_width: tuple[float, ...] = ()  # verifying a round, over plain decoding, at each of the engine's widths


def is_worth_another_pass(survival: Floats, batch: int, prices: Prices) -> bool:
    """Return whether the drafter should go on, given the survival of each proposal's last draft."""
    gains = np.maximum(_NEXT_CHANCE * survival - max(prices.row, _LEAST_SURVIVAL), 0)
    return bool(gains.sum() > batch * prices.draft_pass)


def lengths_worth_verifying(chances: Floats, widths: Sequence[int], prices: Prices) -> NDArray[np.intp]:
    """Return how many drafts to verify for each request, given their `chances` as [requests, positions].

    The likeliest drafts of the whole batch are taken, as many as leave the greatest gain over their price.
    """
    requests = len(chances)
    survival = chances.cumprod(axis=1)
    likeliest_first = np.sort(survival[survival >= _LEAST_SURVIVAL])[::-1]  # [drafts]
    round_widths = np.arange(len(likeliest_first) + 1) / requests  # [drafts + 1]
    price = requests * np.interp(round_widths, widths, prices.by_width)
    taken = int((np.append(0, likeliest_first.cumsum()) - price).argmax())
    if taken == 0:
        return np.zeros(requests, np.intp)
    lengths: NDArray[np.intp] = (survival >= likeliest_first[taken - 1]).sum(axis=1)
    return lengths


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
