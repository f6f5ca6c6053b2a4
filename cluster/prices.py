"""Give each request its own proposal length, by weighing each draft's chance against the time that it takes.

Time is counted in tokens: the *price* of some work is what a request would commit meanwhile at its usual
rate. A draft is worth its price if its *survival*, the probability that it and all before it are accepted, is
more. A round's *width* is the mean number of drafts that it verifies for a request.

A target's replica works out the prices. Its workers and its drafter apply them, on a CPU. On a GPU, vLLM's
adaptive verification does the trimming instead.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LEAST_SURVIVAL = 0.04  # below this a draft is not verified, even if its row seems to be free
_NEXT_CHANCE = 0.8  # that is expected of a draft which is yet to be made


class Prices(NamedTuple):
    """What work costs each request at one batch size, in tokens."""

    draft_pass: float  # one more pass of the drafter
    row: float  # one more draft to verify, in a round of the usual width
    by_width: tuple[float, ...] = ()  # verifying a round, over plain decoding, at each of the engine's widths


def is_worth_another_pass(survival: NDArray[np.float64], batch: int, prices: Prices) -> bool:
    """Return whether the drafter should go on, given the survival of each proposal's last draft."""
    gains = np.maximum(_NEXT_CHANCE * survival - max(prices.row, _LEAST_SURVIVAL), 0)
    return bool(gains.sum() > batch * prices.draft_pass)


def lengths_worth_verifying(
    chances: NDArray[np.float64], widths: Sequence[int], prices: Prices
) -> NDArray[np.intp]:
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
