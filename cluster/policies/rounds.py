"""What a round commits and how long it takes, by batch size and proposal length.

An engine's round is timed in two parts. Drafting takes longer with more *passes* of the drafter, and
verifying with a greater *width*, which is the mean number of drafts in a proposal. Both equal the proposal
length in the simplest case. They are less where proposals are trimmed, and a lookup's proposals may be wider.

A simulator gives only whole rounds' times, which then all count as verifying.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foredraft.cluster.policies.acceptance import AcceptanceModel, Floats
from foredraft.cluster.policies.costs import FirstGuess, RoundCost, guess_for_passes
from foredraft.cluster.policies.trimming import MeanRound, TrimmedRounds
from foredraft.cluster.prices import Prices

# A draft must beat the cost of its row by this factor. Where rows are dear, only the drafts with the highest
# estimates are verified, and those are the likeliest to have been overestimated.
_MARKUP = 1.15


@dataclass(frozen=True)
class Drafting:
    """How an engine makes its proposals."""

    widths: tuple[int, ...] = ()  # those that it may verify; by default, its proposal lengths
    looks_up: bool = False  # some proposals come from the context, and not from the drafter
    is_trimmed: bool = False  # each request has its own length, of which the proposal length is the cap
    idles_at_zero: bool = True  # the drafter stops working once the length has stayed at 0
    may_vary: bool = True  # the output does not depend on the length, so even a fixed one may pause
    guess: FirstGuess = guess_for_passes  # of the drafting time


@dataclass(frozen=True)
class RoundParts:
    """What an engine knows of a round, beyond its drafter's acceptance and its whole time."""

    width: float
    committed: float  # by a mean request, whichever source proposed
    proposed: Sequence[int]  # the verified drafts of each of the drafter's proposals
    passes: int
    # None if the drafter was idle or away, or if its time cannot be told apart.
    drafting_seconds: float | None
    first_drafts: Sequence[bool] = ()  # whether each was right, verified or not


class Estimate(NamedTuple):
    """A request's mean round without lookups. Each of these is [batches, lengths]."""

    tokens: Floats
    width: Floats
    verifying: Floats  # seconds
    drafting: Floats  # seconds

    @property
    def seconds(self) -> Floats:
        return self.verifying + self.drafting


class RoundModel:
    """An estimate of a replica's rounds, which learns from each of them."""

    def __init__(self, lengths: Sequence[int], max_batch: int, guess: FirstGuess, drafting: Drafting) -> None:
        self.lengths = tuple(lengths)
        self.widths = tuple(sorted({*lengths, *drafting.widths}))
        self.acceptance = AcceptanceModel(lengths)
        self.verifying = RoundCost(self.widths, max_batch, guess, goes_by_rows=drafting.is_trimmed)
        pass_counts = [width for width in self.widths if width <= max(lengths)]
        self._drafting = RoundCost(pass_counts, max_batch, drafting.guess, is_smooth=drafting.is_trimmed)
        self._idles_at_zero = drafting.idles_at_zero
        self._trimmed = TrimmedRounds(lengths, max_batch) if drafting.is_trimmed else None

    @property
    def is_trimmed(self) -> bool:
        return self._trimmed is not None

    def observe_acceptance(
        self, batch: int, length: int, accepted: Sequence[int], rounds: int, parts: RoundParts | None
    ) -> None:
        """Learn how the drafter's proposals fared at one of the lengths."""
        self.acceptance.observe(length, accepted, rounds)
        if self._trimmed is not None and parts is not None:
            self._trimmed.observe_first_drafts(parts.first_drafts)
            self._trimmed.observe(batch, length, accepted, parts.proposed, parts.passes)

    def observe_time(self, batch: int, length: int, seconds: float, parts: RoundParts | None) -> None:
        """Learn from a round's whole time."""
        if parts is None:
            self.verifying.observe(batch, length, seconds)
            return
        if parts.drafting_seconds and parts.drafting_seconds < seconds:
            self._drafting.observe(batch, parts.passes, parts.drafting_seconds)
            seconds -= parts.drafting_seconds
        self.verifying.observe(batch, parts.width, seconds)

    def estimate(self, batches: Sequence[float]) -> Estimate:
        """Return the mean round at each of these batch sizes and each length."""
        mean = self._mean_round(batches)
        drafting = self.drafting_seconds(batches, mean.passes)
        if self._idles_at_zero and self.lengths[0] == 0:
            drafting[:, 0] = 0
        return Estimate(mean.tokens, mean.width, self.verifying.seconds_at(batches, mean.width), drafting)

    def drafting_seconds(self, batches: Sequence[float], passes: Floats) -> Floats:
        """Return the time of so many passes, both as [batches, cases]. It is 0 until one has been timed."""
        if not self._drafting.rounds:
            return np.zeros(passes.shape)
        return self._drafting.seconds_at(batches, passes)

    def prices(self, batches: Sequence[float], gains: Floats | float = 1) -> list[Prices]:
        """Return the prices at each batch size, at which requests are `gains` times as fast as estimated.

        What lookups gain does not belong in `gains`. A draft that is cut must be made up for where the text
        cannot be copied, at the drafter's pace, however fast other passages go.
        """
        estimate = self.estimate(batches)
        rates = gains * (estimate.tokens / estimate.seconds).max(axis=1)  # [batches], in tokens a second
        verifying = np.maximum.accumulate(self.verifying.seconds(batches), axis=1)  # [batches, widths]
        by_width = _MARKUP * rates[:, None] * (verifying - verifying[:, :1])

        longest = self.lengths[-1]
        first, last = self.drafting_seconds(batches, np.tile([1.0, longest], (len(batches), 1))).T
        pass_prices = rates * np.maximum(last - first, 0) / max(longest - 1, 1)  # [batches]

        prices = []
        for pass_price, width_prices, usual in zip(pass_prices, by_width, estimate.width[:, -1], strict=True):
            narrower, wider = np.interp([usual / 2, usual / 2 + 1], self.widths, width_prices)
            prices.append(Prices(float(pass_price), float(wider - narrower), tuple(width_prices.tolist())))
        return prices

    def _mean_round(self, batches: Sequence[float]) -> MeanRound:
        if self._trimmed is not None:
            return self._trimmed.estimate(batches)
        tokens, _ = self.acceptance.tokens()
        lengths = np.tile(np.array(self.lengths, np.float64), (len(batches), 1))
        return MeanRound(np.tile(tokens, (len(batches), 1)), width=lengths, passes=lengths)
