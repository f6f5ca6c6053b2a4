"""How long a round takes, by batch size and proposal length, learnt from the rounds themselves.

The model works in the logarithm of seconds, so that a difference is a ratio of times:

    log seconds = first guess(batch, length) + offset(batch, length)

The first guess is a fixed formula for a kind of hardware, which has the right shape but no scale. The offsets
are learnt, on a grid whose rows are the batch sizes 1, 2, 4, ... and whose columns are the proposal lengths.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from foredraft.cluster.policies.acceptance import Floats

# The prior: how far the offsets may be from 0, as standard deviations in log seconds.
_SCALE_SPREAD = 5.0  # of all together, since the first guess has no scale
_BATCH_SPREAD = 0.6  # of a smooth curve over the batch sizes
_LENGTH_SPREAD = 0.2  # of a smooth curve over the lengths
_SINGLE_LENGTH_SPREAD = 0.04  # of each length by itself
_PLAIN_DECODING_SPREAD = 0.25  # of length 0, since drafting at all has a price of its own
_ROWS_SPREAD = 0.3  # of a smooth curve over a step's rows

# How the offsets change with time.
_DRIFT = 0.004  # of all together in one round, as contexts grow and neighbours come and go
_AGEING = 4e-6  # the share of the prior's covariance that each round brings back
_AGEING_ROUNDS = 32  # that is added this often, in one go
_DOUBTED_SPREAD = 0.3  # of a cell that is to be learnt anew

# The noise: the standard deviation of one round's log seconds about the true cost. It is learnt too.
_FIRST_NOISE = 0.06
_LEAST_NOISE = 0.02
_NOISE_LEARNING_RATE = 0.03

# A stall, or a shape's first use, may make one round many times slower. So a round counts as at most this
# many standard deviations from what was expected.
_MOST_DEVIATIONS_SLOWER = 2.5
_MOST_DEVIATIONS_FASTER = 4

_DRAFT_STEPS = 0.1  # In the first guesses, one draft costs this much of a step of the target.
_FREE_CPU_ROWS = 12  # 13 with bfloat16 arithmetic, and 7 without

# A function from batch sizes and proposal lengths, which broadcast, to log seconds but for a constant.
FirstGuess = Callable[[float | Floats, float | Floats], Floats]


def guess_for_gpu(batch: float | Floats, length: float | Floats) -> Floats:
    """Return the first guess of a whole round on a GPU."""
    log_steps: Floats = np.log(np.exp(verifying_on_gpu(batch, length)) + _DRAFT_STEPS * length)
    return log_steps


def guess_for_cpu(batch: float | Floats, length: float | Floats) -> Floats:
    """Return the first guess of a whole round on a CPU, for a caller that does not time its parts."""
    drafting = _DRAFT_STEPS * length * np.hypot(1, batch / _FREE_CPU_ROWS)
    log_steps: Floats = np.log(np.exp(verifying_on_cpu(batch, length)) + drafting)
    return log_steps


def verifying_on_gpu(batch: float | Floats, length: float | Floats) -> Floats:
    """Return the first guess of verifying on a GPU, on which rows are nearly free until there are about 64.

    A draft's row costs half of a request's, since the request's row also pays for reading the context.
    """
    rows = batch * (1 + length / 2)
    log_steps: Floats = np.log(1 + rows / 64)
    return log_steps


def verifying_on_cpu(batch: float | Floats, length: float | Floats) -> Floats:
    """Return the first guess of verifying on a CPU.

    It multiplies a few rows in the time that it reads the weights, and pays in full for more. The root of the
    sum of fourth powers is a smooth maximum of the two times.
    """
    rows = batch * (1 + length)
    log_steps: Floats = np.log1p((rows / _FREE_CPU_ROWS) ** 4) / 4
    return log_steps


def guess_for_passes(batch: float | Floats, passes: float | Floats) -> Floats:
    """Return the first guess of drafting a token a pass. The pass that fills the cache runs even at 0."""
    log_passes: Floats = np.log(1 + np.maximum(passes, 1)) + np.log1p(batch / 32)
    return log_passes


def guess_for_one_pass(batch: float | Floats, passes: float | Floats) -> Floats:
    """Return the first guess of drafting a whole proposal at once, whatever its length."""
    return guess_for_passes(batch, np.zeros_like(passes))


class RoundCost:
    """An estimate of a round's time at any batch size and each proposal length.

    It is a Kalman filter whose state is the grid of offsets, flattened row by row into *cells*. Neighbouring
    cells are taken to be alike, so one round says something of cells that were never tried. All cells drift
    together, so a slow spell of the machine is not blamed on the length that was in use.

    Where each length has kernels or graphs of its own, it may cost unlike its neighbours. With `is_smooth`,
    as where a step mixes lengths, it may not. With `goes_by_rows`, two cells are alike if their steps
    verify about as many tokens. One more draft then seems cheap for a lone request, whatever the noise.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        max_batch: int,
        guess: FirstGuess = guess_for_gpu,
        is_smooth: bool = False,
        goes_by_rows: bool = False,
    ) -> None:
        self.lengths = tuple(lengths)
        self.rounds = 0  # how many have been timed
        self.largest_batch = 0  # of those
        self._guess = guess

        doublings = math.ceil(math.log2(max(max_batch, 2)))
        self._grid_log_batches = np.arange(doublings + 1, dtype=np.float64)  # [rows], to base 2
        self._grid_lengths = np.array(lengths, dtype=np.float64)  # [lengths]
        self._grid_shape = (doublings + 1, len(lengths))

        # Both covariances are [cells, cells].
        self._prior = _batch_effect(self._grid_log_batches, self._grid_lengths)
        if goes_by_rows:
            self._prior += _rows_effect(self._grid_log_batches, self._grid_lengths)
        else:
            self._prior += _length_effect(self._grid_log_batches, self._grid_lengths, is_smooth)
        self._offsets = np.zeros(len(self._prior))  # [cells]
        self._covariance = self._prior + _SCALE_SPREAD**2
        self._noise_variance = _FIRST_NOISE**2

    def observe(self, batch: int, length: float, seconds: float) -> None:
        """Learn from one round's time, by one update of the filter. `length` may lie between two columns."""
        weights = self._cell_weights(batch, length)  # [cells]
        error = math.log(seconds) - float(self._guess(batch, length) + weights @ self._offsets)

        # How each cell varies with that blend, and how large an error was to be expected.
        cross_covariance = self._covariance @ weights  # [cells]
        error_variance = float(cross_covariance @ weights) + self._noise_variance
        deviation = math.sqrt(error_variance)
        error = max(error, -_MOST_DEVIATIONS_FASTER * deviation)
        error = min(error, _MOST_DEVIATIONS_SLOWER * deviation)

        self._offsets += cross_covariance * (error / error_variance)
        explained = np.outer(cross_covariance, cross_covariance / error_variance)  # [cells, cells]
        self._covariance -= explained - _DRIFT**2

        # The noise grows when errors are larger than expected, and shrinks when they are smaller.
        noise_factor = (1 - _NOISE_LEARNING_RATE) + _NOISE_LEARNING_RATE * error**2 / error_variance
        self._noise_variance = max(self._noise_variance * noise_factor, _LEAST_NOISE**2)

        self.largest_batch = max(self.largest_batch, batch)
        self.rounds += 1
        if self.rounds % _AGEING_ROUNDS == 0:
            self._covariance += _AGEING * _AGEING_ROUNDS * self._prior

    def doubt(self, batch: int, length: int) -> None:
        """Let the next rounds of this batch size and length outweigh all that was learnt of their time."""
        weights = self._cell_weights(batch, length)  # [cells]
        variance = float(weights @ self._covariance @ weights)
        if variance < _DOUBTED_SPREAD**2:
            cells = weights > 0
            self._covariance[np.ix_(cells, cells)] += _DOUBTED_SPREAD**2 - variance

    def seconds(self, batches: Sequence[float]) -> Floats:
        """Return the expected time of a round, as [batches, lengths]."""
        offsets = self._row_weights(batches) @ self._offsets.reshape(self._grid_shape)  # [batches, lengths]
        guess = self._guess(np.array(batches)[:, None], self._grid_lengths)  # [batches, lengths]
        seconds: Floats = np.exp(guess + offsets)
        return seconds

    def seconds_at(self, batches: Sequence[float], lengths: Floats) -> Floats:
        """Return the expected time at each batch size's own `lengths`, both as [batches, cases]."""
        offsets = self._row_weights(batches) @ self._offsets.reshape(self._grid_shape)  # [batches, lengths]
        blended = [np.interp(own, self._grid_lengths, row) for own, row in zip(lengths, offsets, strict=True)]
        seconds: Floats = np.exp(self._guess(np.array(batches)[:, None], lengths) + blended)
        return seconds

    def variance_against(self, batch: int, column: int) -> Floats:
        """Return how uncertain each length's cost is beside that of the length in `column`, as [lengths].

        That is the variance of the difference of their log seconds, in which what they share cancels.
        """
        weights = self._row_weights([batch])[0]  # [rows]
        by_cell = self._covariance.reshape(self._grid_shape * 2)  # [rows, lengths, rows, lengths]
        at_batch = weights @ np.tensordot(weights, by_cell, axes=1)  # [lengths, lengths]
        # Var(a - b) = Var(a) + Var(b) - 2 Cov(a, b), which rounding can take just below 0.
        variance: Floats = at_batch.diagonal() + at_batch[column, column] - 2 * at_batch[column]
        return np.maximum(variance, 0)

    def _cell_weights(self, batch: int, length: float) -> Floats:
        """Return a round as a blend of the cells around it, as [cells]."""
        return np.outer(self._row_weights([batch])[0], self._column_weights(length)).ravel()

    def _column_weights(self, length: float) -> Floats:
        """Return a length as a blend of the two nearest columns of the grid, as [lengths]."""
        columns = np.arange(len(self.lengths))
        weights: Floats = np.maximum(1 - np.abs(np.interp(length, self._grid_lengths, columns) - columns), 0)
        return weights

    def _row_weights(self, batches: Sequence[float]) -> Floats:
        """Return each batch size as a blend of the two nearest rows of the grid, as [batches, rows]."""
        log_batches = np.minimum(np.log2(batches), self._grid_log_batches[-1])  # [batches]
        distances: Floats = np.abs(log_batches[:, None] - self._grid_log_batches)  # [batches, rows]
        return np.maximum(1 - distances, 0)


def _batch_effect(log_batches: Floats, lengths: Floats) -> Floats:
    """Return how the offsets are expected to vary together by the batch size, as [cells, cells]."""
    across_batches = _BATCH_SPREAD**2 * _similarity(log_batches, scale=3)  # [rows, rows]
    return np.asarray(np.kron(across_batches, np.ones((len(lengths), len(lengths)))))


def _rows_effect(log_batches: Floats, lengths: Floats) -> Floats:
    """Return how they are expected to vary together by the rows of a step, as [cells, cells].

    Reading the weights counts as some rows, since a few more matter little beside it.
    """
    step_rows = np.outer(2**log_batches, 1 + lengths).ravel()  # [cells]
    return _ROWS_SPREAD**2 * _similarity(np.log(_FREE_CPU_ROWS + step_rows), scale=1)


def _length_effect(log_batches: Floats, lengths: Floats, is_smooth: bool) -> Floats:
    """Return how they are expected to vary together by the length, as [cells, cells]."""
    is_plain = lengths == 0  # [lengths]
    if is_smooth:
        across_lengths = _LENGTH_SPREAD**2 * _similarity(np.log1p(lengths), scale=2)
    else:
        across_lengths = _LENGTH_SPREAD**2 * _similarity(np.log1p(lengths), scale=1)
        across_lengths += _SINGLE_LENGTH_SPREAD**2 * np.eye(len(lengths))
        across_lengths[np.ix_(is_plain, is_plain)] += _PLAIN_DECODING_SPREAD**2
    # Half of a length's effect holds at every batch size and half at nearby ones. A little holds at one only.
    carry_over = 0.5 + 0.5 * _similarity(log_batches, scale=2) + 0.05 * np.eye(len(log_batches))
    return np.asarray(np.kron(carry_over, across_lengths))


def _similarity(values: Floats, scale: float) -> Floats:
    """Return a Gaussian kernel, as [values, values]: 1 for equal values, and 0.6 for those `scale` apart."""
    distances = np.subtract.outer(values, values) / scale
    return np.asarray(np.exp(-0.5 * distances**2))
