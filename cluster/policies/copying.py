"""Make room for lookups, on an engine that must shape each step before the step's proposals exist.

That is every engine on a GPU. Its steps take their shape from how recent steps would have fared: they are
made wider than the drafter's proposals while long matches are common, and the drafter's later passes are left
out while lookups serve nearly the whole batch. The scheduler tells every rank the same shape.

The controller probes only the drafter's lengths. A greater width that once seemed dear, perhaps in a slow
spell, would never be timed again. So the next width gets a *retrial* now and then, if lookups could fill it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.policies.rounds import RoundModel

_RECENT_STEPS = 8
_GAIN_TO_RESHAPE = 1.01

_RETRIAL_PERIOD = 512  # in rounds
_RETRIAL_ROUNDS = 4  # at the least, since a retrial lasts until the next plan
_GAIN_TO_RETRY = 1.03  # in tokens, if the wider step took no longer


class Shape(NamedTuple):
    """What a step proposes."""

    width: int  # the most tokens in any proposal
    length: int  # the most that the drafter makes


class ShapeChoice(NamedTuple):
    """The best shape for a step, and what it is worth."""

    shape: Shape
    gain: float  # how many times as fast it is as a step that the drafter's length alone has shaped


class Prospects:
    """What lookups of any length were expected to gain in recent steps."""

    def __init__(self, widest: int) -> None:
        self.share = 0.0  # of the requests, those for which the lookup beat the drafter
        self.survival: Floats = np.zeros(widest)  # of each position, as a mean over all requests

    def observe(self, share: float, survival: Sequence[float]) -> None:
        """Count one step."""
        self.share += (share - self.share) / _RECENT_STEPS
        self.survival += (np.array(survival) - self.survival) / _RECENT_STEPS


class Retrials:
    """The schedule by which a step is made wider than seems best, so that its time is measured anew."""

    def __init__(self) -> None:
        self._next_round = _RETRIAL_PERIOD  # in which one may begin
        self._end_round = 0  # of the latest

    def width(
        self, model: RoundModel, prospects: Prospects, batch: int, best: int, widths: Sequence[int], now: int
    ) -> int:
        """Return the width for round `now`: the `best` of `widths`, or in a retrial the next after it."""
        wider = min((width for width in widths if width > best), default=best)
        gain = (1 + prospects.survival[:wider].sum()) / (1 + prospects.survival[:best].sum())
        if wider <= model.lengths[-1] or gain < _GAIN_TO_RETRY:
            return best
        if now >= self._next_round:
            self._next_round = now + _RETRIAL_PERIOD
            self._end_round = now + _RETRIAL_ROUNDS
            model.verifying.doubt(batch, wider)
        return wider if now < self._end_round else best


def best_shape(
    model: RoundModel, prospects: Prospects, batch: int, length: int, least_length: int, widths: Sequence[int]
) -> ShapeChoice:
    """Return the shape that commits the most tokens a second at this batch size, with its gain.

    `length` is the one that suits the drafter alone, and `least_length` only keeps its cache filled. `widths`
    are those that the step may have.
    """
    drafting = [_whole_drafting(model, batch, length)]
    if length > least_length:
        drafting.append(_least_drafting(model, batch, least_length))

    unshaped_rate = _rate(model, prospects, batch, length, drafting[0])
    best = ShapeChoice(Shape(length, length), gain=1.0)
    rate_to_beat = _GAIN_TO_RESHAPE * unshaped_rate
    for option in drafting:
        for width in widths:
            rate = _rate(model, prospects, batch, width, option) if width >= length else 0
            if rate > rate_to_beat:
                best = ShapeChoice(Shape(width, option.length), gain=rate / unshaped_rate)
                rate_to_beat = rate
    return best


class _Drafting(NamedTuple):
    """A mean round of the drafter alone, at one length."""

    length: int
    tokens: float
    width: float
    seconds: float  # of its drafting


def _whole_drafting(model: RoundModel, batch: int, length: int) -> _Drafting:
    estimate = model.estimate([batch])
    cell = (0, model.lengths.index(length))
    return _Drafting(length, estimate.tokens[cell], estimate.width[cell], estimate.drafting[cell])


def _least_drafting(model: RoundModel, batch: int, least_length: int) -> _Drafting:
    tokens = 1 + model.acceptance.survival()[:least_length].sum()
    seconds = model.drafting_seconds([batch], np.array([[least_length]]))[0, 0]
    return _Drafting(least_length, tokens, least_length, seconds)


def _rate(model: RoundModel, prospects: Prospects, batch: int, width: int, drafting: _Drafting) -> float:
    """Return a request's tokens a second in steps of this width."""
    share = prospects.share
    accepted_drafts = drafting.tokens - 1
    accepted_copies = max(prospects.survival[:width].sum(), share * accepted_drafts)
    tokens = 1 + accepted_copies + (1 - share) * accepted_drafts
    verified = share * width + (1 - share) * drafting.width if model.is_trimmed else width
    verifying_seconds = model.verifying.seconds_at([batch], np.array([[verified]]))[0, 0]
    return float(tokens / (verifying_seconds + drafting.seconds))
