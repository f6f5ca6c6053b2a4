"""Make room for lookups, on an engine that must shape each step before the step's proposals exist.

That is every engine on a GPU. Its steps take their shape from how recent steps would have fared: they are
made wider than the drafter's proposals while long matches are common, and the drafter's later passes are left
out while lookups serve nearly the whole batch. The scheduler tells every rank the same shape.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.policies.rounds import RoundModel

_RECENT_STEPS = 8
_GAIN_TO_RESHAPE = 1.01


class Shape(NamedTuple):
    """What a step proposes."""

    width: int  # the most tokens in any proposal
    length: int  # the most that the drafter makes


class Prospects:
    """What lookups of any length were expected to gain in recent steps."""

    def __init__(self, widest: int) -> None:
        self.share = 0.0  # of the requests, those for which the lookup beat the drafter
        self.survival: Floats = np.zeros(widest)  # of each position, as a mean over all requests

    def observe(self, share: float, survival: Sequence[float]) -> None:
        """Count one step."""
        self.share += (share - self.share) / _RECENT_STEPS
        self.survival += (np.array(survival) - self.survival) / _RECENT_STEPS


def best_shape(
    model: RoundModel, prospects: Prospects, batch: int, length: int, least_length: int, widths: Sequence[int]
) -> Shape:
    """Return the shape that commits the most tokens a second at this batch size.

    `length` is the one that suits the drafter alone, and `least_length` only keeps its cache filled. `widths`
    are those that the step may have.
    """
    estimate = model.estimate([batch])
    column = model.lengths.index(length)
    drafting = [
        _Drafting(length, *(part[0, column] for part in (estimate.tokens, estimate.width, estimate.drafting)))
    ]
    if length > least_length:
        tokens = 1 + model.acceptance.survival()[:least_length].sum()
        seconds = model.drafting_seconds([batch], np.array([[least_length]]))[0, 0]
        drafting.append(_Drafting(least_length, tokens, least_length, seconds))

    best = Shape(length, length)
    rate_to_beat = _GAIN_TO_RESHAPE * _rate(model, prospects, batch, length, drafting[0])
    for option in drafting:
        for width in widths:
            rate = _rate(model, prospects, batch, width, option) if width >= length else 0
            if rate > rate_to_beat:
                best = Shape(width, option.length)
                rate_to_beat = rate
    return best


class _Drafting(NamedTuple):
    """A mean round of the drafter alone, at one length."""

    length: int
    tokens: float
    width: float
    seconds: float  # of its drafting


def _rate(model: RoundModel, prospects: Prospects, batch: int, width: int, drafting: _Drafting) -> float:
    """Return a request's tokens a second in steps of this width."""
    share = prospects.share
    accepted_drafts = drafting.tokens - 1
    accepted_copies = max(prospects.survival[:width].sum(), share * accepted_drafts)
    tokens = 1 + accepted_copies + (1 - share) * accepted_drafts
    verified = share * width + (1 - share) * drafting.width if model.is_trimmed else width
    verifying_seconds = model.verifying.seconds_at([batch], np.array([[verified]]))[0, 0]
    return float(tokens / (verifying_seconds + drafting.seconds))
