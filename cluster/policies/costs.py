"""How long a round takes, by batch size and proposal length, learnt from the rounds themselves."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from foredraft.cluster.policies.acceptance import Floats

_DRIFT = 0.004  # of all costs together in one round, as contexts grow and neighbours come and go
_AGEING, _AGEING_ROUNDS = 4e-6, 32  # the share of the first doubt that each round brings back
_LEAST_NOISE = 0.02


def _likeness(values: Floats, scale: float) -> Floats:
    return np.asarray(np.exp(-0.5 * (np.subtract.outer(values, values) / scale) ** 2))


# Log seconds but for a constant, from the batch size and the length. A draft costs a tenth of a step.
FirstGuess = Callable[[Any, Any], Any]


def guess_for_gpu(batch: Any, length: Any) -> Any:
    """Rows are nearly free at first, and a draft's row is cheaper than a request's, which reads a context."""
    return np.log(1 + 0.1 * length + batch * (1 + length / 2) / 64)


def guess_for_cpu(batch: Any, length: Any) -> Any:
    """A core multiplies about six rows in the time that it reads the weights, and pays in full for more."""
    return np.log(np.hypot(1, batch * (1 + length) / 6) + 0.1 * length * np.hypot(1, batch / 6))


class RoundCost:
    """A Kalman filter over log seconds, on a grid of batch sizes that double and of lengths.

    Neighbouring cells are taken to be alike, so one round says something of cells that were never tried. All
    cells drift together, so a slow spell of the machine is not blamed on the length that was in use.
    """

    def __init__(self, lengths: Sequence[int], max_batch: int, guess: FirstGuess = guess_for_gpu) -> None:
        self._guess = guess
        self.lengths, self.rounds = tuple(lengths), 0
        self._doublings = doublings = np.arange(math.ceil(math.log2(max(max_batch, 2))) + 1.0)
        self._sizes = sizes = np.array(lengths, float)
        by_length = 0.2**2 * _likeness(np.log1p(sizes), 1) + 0.04**2 * np.eye(len(sizes))
        by_length += 0.15**2 * np.outer(sizes == 0, sizes == 0)  # drafting at all has a price of its own
        self._doubt = np.kron(0.6**2 * _likeness(doublings, 3), np.ones_like(by_length))
        self._doubt += np.kron(0.5 + 0.5 * _likeness(doublings, 2) + 0.05 * np.eye(len(doublings)), by_length)
        self._offsets, self._covariance = np.zeros(len(self._doubt)), self._doubt + 5.0**2
        self._noise = 0.06**2

    def observe(self, batch: int, length: int, seconds: float) -> None:
        column, weights = self.lengths.index(length), self._weights([batch])[0]
        cells = slice(column, None, len(self.lengths))
        guess = self._guess(batch, length)
        surprise = math.log(seconds) - guess - weights @ self._offsets[cells]
        leverage = self._covariance[:, cells] @ weights
        variance = leverage[cells] @ weights + self._noise
        # A stall, or a shape's first use, may make one round many times slower.
        surprise = min(max(surprise, -4 * variance**0.5), 2.5 * variance**0.5)
        self._offsets += leverage * (surprise / variance)
        self._covariance -= np.outer(leverage, leverage / variance) - _DRIFT**2
        self._noise = max(self._noise * (0.97 + 0.03 * surprise**2 / variance), _LEAST_NOISE**2)
        self.rounds += 1
        if not self.rounds % _AGEING_ROUNDS:
            self._covariance += _AGEING * _AGEING_ROUNDS * self._doubt

    def seconds(self, batches: Sequence[float]) -> Floats:
        """[batches, lengths]"""
        offsets = self._weights(batches) @ self._offsets.reshape(len(self._doublings), -1)
        return np.exp(self._guess(np.array(batches)[:, None], self._sizes) + offsets)  # type: ignore[no-any-return]

    def variance_against(self, batch: int, column: int) -> Floats:
        """Of each length's log cost, less that of the length in `column`."""
        weights, shape = self._weights([batch])[0], (len(self._doublings), len(self.lengths))
        among = weights @ np.tensordot(weights, self._covariance.reshape(shape + shape), 1)
        return np.maximum(among.diagonal() + among[column, column] - 2 * among[column], 0)  # type: ignore[no-any-return]

    def _weights(self, batches: Sequence[float]) -> Floats:
        """[batches, grid]: each batch size as a blend of its two neighbours."""
        places = np.minimum(np.log2(batches), self._doublings[-1])
        return np.maximum(1 - np.abs(places[:, None] - self._doublings), 0)  # type: ignore[no-any-return]
