"""What the scaling policy remembers of a pool: a sample of its load every ten seconds, for two hours."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from foredraft.cluster.policies.acceptance import Floats

SAMPLE_SECONDS = 10
_MOST_SAMPLES = 720
_UNSETTLED_SAMPLES = 6
_RECURRING_SHARE = 0.5  # of the typical demand
_LULL_MARGIN = 4  # High demand is waited for this many times as long as it has ever stayed away.
_LEAST_CALM_SECONDS = 600  # of history before a peak, for that to be known as a rare one
_APART_SECONDS = 180  # between two samples, for them to belong to different peaks
_LONE_PEAK_MARGIN = 1.3  # over the highest demand that has come twice
_FADING_SECONDS = 3600  # A sample of this age counts for 1/e of a new one.


class PoolSample(NamedTuple):
    """The pool at one time. The last four are in requests a second."""

    demand: float  # in replicas
    replicas: float  # that served it
    finished: float
    missed: float  # the SLO, though more replicas might have met it
    too_long: float  # missed it by their own prompts
    too_slow: float  # missed it since even a lone request does


def _no_samples() -> Floats:
    return np.zeros((0, len(PoolSample._fields)))


@dataclass(frozen=True, eq=False)
class History:
    """The samples of a pool, the oldest first. Every array that it gives is [samples]."""

    table: Floats = field(default_factory=_no_samples)  # [samples, fields of `PoolSample`]
    sampled_at: float = -np.inf  # the time of the latest

    def is_due(self, now: float) -> bool:
        """Return whether it is time for another sample. It is, too, if the clock has been set back."""
        return not 0 <= now - self.sampled_at < SAMPLE_SECONDS

    def plus(self, sample: PoolSample, now: float) -> "History":
        """Return this history with one more sample."""
        # Samples keep to their beat, though each decision comes a little after it.
        is_on_beat = 0 <= now - self.sampled_at < 2 * SAMPLE_SECONDS
        sampled_at = self.sampled_at + SAMPLE_SECONDS if is_on_beat else now
        return History(np.vstack([self.table[1 - _MOST_SAMPLES :], sample]), sampled_at)

    def followed_by(self, later: "History") -> "History":
        """Return this history and a later one as one. The time between the two is left out."""
        table = np.vstack([self.table, later.table])[-_MOST_SAMPLES:]
        return History(table, later.sampled_at if later.seconds else self.sampled_at)

    @property
    def seconds(self) -> float:
        return len(self.table) * SAMPLE_SECONDS

    @property
    def weights(self) -> Floats:
        """How much each sample counts, which is less the older it is."""
        ages = SAMPLE_SECONDS * np.arange(len(self.table))[::-1]
        return np.asarray(np.exp(-ages / _FADING_SECONDS))

    @property
    def demand(self) -> Floats:
        return self._column("demand")

    @property
    def replicas(self) -> Floats:
        return self._column("replicas")

    @property
    def missed(self) -> Floats:
        return self._column("missed")

    @property
    def judged(self) -> Floats:
        """The requests a second that finished, less those that no fleet could have served within the SLO."""
        hopeless = self._column("too_long") + self._column("too_slow")
        return np.asarray(np.maximum(self._column("finished") - hopeless, self.missed))

    def _column(self, name: str) -> Floats:
        return self.table[:, PoolSample._fields.index(name)]

    def settled(self) -> "History":
        """Return the history without its first minute of traffic, in which replicas knew little of that."""
        if len(self.table) == _MOST_SAMPLES or not self.demand.any():
            return self
        first = int(np.flatnonzero(self.demand)[0]) + _UNSETTLED_SAMPLES
        return History(self.table[min(first, len(self.table) - 1) :], self.sampled_at)

    def without_lone_peak(self, over_for: float) -> "History":
        """Return the history with a peak that has come only once cut down to a margin over those that recur.

        A peak is cut only when it has been over for so many seconds. Until then it may be a lasting rise.
        """
        demand = self.demand
        seconds_before_peak = SAMPLE_SECONDS * int(demand.argmax())
        if seconds_before_peak < _LEAST_CALM_SECONDS and len(self.table) < _MOST_SAMPLES:
            return self
        apart = _samples(_APART_SECONDS)
        highest_before = np.maximum.accumulate(demand)[:-apart]
        reached_twice = np.minimum(demand[apart:], highest_before).max()
        ceiling = _LONE_PEAK_MARGIN * reached_twice
        if demand[-_samples(over_for) :].max() > ceiling:
            return self
        table = self.table.copy()
        table[:, PoolSample._fields.index("demand")] = np.minimum(demand, ceiling)
        return History(table, self.sampled_at)

    def still_recurring(self, least_wait: float, most_wait: float) -> "History":
        """Return the history, or only its last part if the demand before that is not expected back.

        That is when no demand like the typical one has come for a while, which is within the given bounds.
        """
        is_high = self.demand >= _RECURRING_SHARE * self._highest_typical_demand()
        wait = min(max(_LULL_MARGIN * _longest_lull(is_high), least_wait), most_wait)
        first = -_samples(wait)
        return self if is_high[first:].any() else History(self.table[first:], self.sampled_at)

    def _highest_typical_demand(self) -> float:
        """Return the most that the typical demand has been, at any sample.

        The present one fades in a calm spell, until the calm itself would pass for the return of high demand.
        """
        requests = self.weights * self.demand
        typical_so_far = np.cumsum(requests * self.demand) / np.maximum(np.cumsum(requests), 1e-9)
        return float(typical_so_far.max())

    def total(self) -> PoolSample:
        """Return the weighted sum of the samples."""
        return PoolSample(*(self.weights @ self.table).tolist())

    def longest_gap_seconds(self) -> float:
        """Return the longest time without demand after which demand has come back."""
        return _longest_lull(self.demand > 0)


def _longest_lull(is_busy: NDArray[np.bool_]) -> float:
    """Return the most seconds that have passed between two busy samples."""
    return float(SAMPLE_SECONDS * (np.diff(np.flatnonzero(is_busy)).max(initial=1) - 1))


def typical_demand(demand: Floats, weights: Floats) -> float:
    """Return the demand that a mean request has met. Each demand counts by its requests, and so by itself."""
    return float(weights @ demand**2) / max(float(weights @ demand), 1e-9)


def windows(series: Floats, seconds: float, before: float | None = None) -> Floats:
    """Return the `seconds` that end with each sample, as [samples, window].

    Until the series begins, it is taken to have been `before`, or else what it was first.
    """
    width = _samples(seconds)
    padding = np.full(width - 1, series[0] if before is None else before)
    return sliding_window_view(np.concatenate([padding, series]), width)


def earlier(series: Floats, seconds: float) -> Floats:
    """Return what each sample was so many seconds before."""
    return windows(series, seconds + SAMPLE_SECONDS)[:, 0]


def moving_mean(series: Floats, seconds: float) -> Floats:
    """Return the mean of the `seconds` that end with each sample. Early samples share the first such mean."""
    width = min(_samples(seconds), len(series))
    means = np.convolve(series, np.full(width, 1 / width), mode="valid")
    return np.concatenate([np.full(width - 1, means[0]), means])


def _samples(seconds: float) -> int:
    return min(max(round(seconds / SAMPLE_SECONDS), 1), _MOST_SAMPLES)
