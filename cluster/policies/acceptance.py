"""How many tokens a round commits at each proposal length, learnt from the rounds themselves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]

_KEEP = 0.5 ** (1 / 1500)  # of the evidence, each round
_FIRST_GUESS, _GUESS_WEIGHT = 0.7, 4  # an unseen position is taken to be like the one before it
_OWN_SPREAD = 0.04  # how far a length's own rounds may differ from what all rounds say of it
_RECENT_TRIALS, _RECENT_ROUNDS = 48, 16


class AcceptanceModel:
    """Every round teaches about each position up to its length, and so about every shorter length too.

    Block drafters break that a little, since a longer block changes its first drafts. So each length's own
    rounds count as well, and win where there are enough of them.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths, self._column = np.array(lengths), {length: i for i, length in enumerate(lengths)}
        self._positions = np.zeros((2, max(lengths)))  # drafts tried, and accepted
        self._own = np.zeros((2, len(lengths)))  # requests' rounds, and their tokens
        self._recent = np.zeros(2)  # at the first position: tried, and accepted

    def observe(self, length: int, accepted: Sequence[int], rounds: int = 1) -> None:
        """`accepted` has an entry for each request in each of the `rounds`."""
        self._positions *= _KEEP**rounds
        self._own *= _KEEP**rounds
        if not (length and accepted):
            return
        at_least = np.bincount(accepted, minlength=length + 1)[::-1].cumsum()[::-1]
        self._recent *= max(1 - len(accepted) / _RECENT_TRIALS, (1 - 1 / _RECENT_ROUNDS) ** rounds)
        self._recent += at_least[:2]
        self._forget_if_changed()
        self._positions[0, :length] += at_least[:length]
        self._positions[1, :length] += at_least[1 : length + 1]
        self._own[:, self._column[length]] += (len(accepted), at_least.sum())

    def survival(self) -> Floats:
        """The share of rounds that accept each position."""
        return np.cumprod(self._chances())

    def tokens(self) -> tuple[Floats, Floats]:
        """For each length: the tokens that a request commits in a round, and their relative variance."""
        chances = self._chances()
        survival = np.cumprod(np.append(1.0, chances))
        pooled, odd = survival.cumsum()[self._lengths], 2 * np.arange(len(survival)) + 1
        noise = (survival * odd).cumsum()[self._lengths] / pooled**2 - 1  # of one request's round
        unsure = np.append(0, np.cumsum((1 - chances) / chances / (self._positions[0] + _GUESS_WEIGHT)))
        # A position's error scales the tokens from there on, which are about a third of them on average.
        doubt = (_OWN_SPREAD**2 + unsure[self._lengths] / 9) * (self._lengths > 0)
        rounds, own = self._own
        weight = doubt / (doubt * rounds + noise + 1e-6)  # of each of its own rounds
        return pooled + weight * (own - rounds * pooled), doubt * (1 - weight * rounds)

    def _chances(self) -> Floats:
        """Of each position, if those before it were accepted."""
        chances = [_FIRST_GUESS]
        for tried, accepted in self._positions.T.tolist():
            weight = _GUESS_WEIGHT if len(chances) > 1 else 1
            chances.append((accepted + weight * chances[-1]) / (tried + weight))
        return np.clip(chances[1:], 1e-3, 1 - 1e-3)

    def _forget_if_changed(self) -> None:
        """When the traffic changes, the past should count for less than the few rounds since."""
        (tried, accepted), (recent, recent_accepted) = self._positions[:, 0].tolist(), self._recent.tolist()
        if tried > recent:
            usual = accepted / tried
            if (
                abs(recent_accepted / recent - usual)
                > 0.03 + 3 * ((usual * (1 - usual) + 0.02) / recent) ** 0.5
            ):
                self._positions *= recent / tried / 2
                self._own *= recent / tried / 2


class DrafterHealth:
    """Hard traffic still gets some drafts accepted. A broken drafter gets next to none, on any request."""

    _WINDOW, _NEAR_ZERO, _MENDED, _REQUESTS = 200, 0.02, 0.06, 4

    def __init__(self) -> None:
        self.broken = False
        self._tried = self._accepted = 0.0
        self._requests: dict[str, None] = {}  # the last few

    def observe(self, request: str, any_accepted: bool) -> None:
        keep = 1 - 1 / self._WINDOW
        self._tried, self._accepted = self._tried * keep + 1, self._accepted * keep + any_accepted
        if len(self._requests) < self._REQUESTS:
            self._requests[request] = None
        rate = self._accepted / self._tried
        if rate > self._MENDED:
            self.broken = False
            self._requests.clear()
        elif (
            rate < self._NEAR_ZERO
            and self._tried > self._WINDOW / 3
            and len(self._requests) == self._REQUESTS
        ):
            self.broken = True
