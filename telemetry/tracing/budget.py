"""A replica's budget of spans, and how much detail it gives each request once that has ended.

The budget is a bucket that fills at `tracing.max_spans_per_second`. An ordinary request may draw on it only
while it is over half full, so the rest is always there for those that someone will want to look at.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from foredraft.cluster.config.serving import FEWEST_SPANS_PER_TRACE

_BUCKET_SECONDS = 120  # of spans that the bucket holds
_OVERDRAFT = 0.1  # of the bucket, by which one trace may take it below its priority's level
_OUTLINE_LEVEL = 0.1  # below this, what is left is for failures


class Priority(Enum):
    """A claim on the budget. Its value is the share of the bucket that it leaves to those above it."""

    FAILURE = 0.0
    NOTABLE = 0.2  # it missed the SLO, drafted unusually badly, or had lost a target
    ASKED_FOR = 0.35  # by its caller's `traceparent`
    ORDINARY = 0.5


@dataclass(frozen=True, slots=True)
class Detail:
    """How many spans one request's trace may have."""

    most_spans: int
    most_merged: int = 64  # of those, the spans of merged rounds in one sequence
    has_single_rounds: bool = True


TOTALS_ONLY = Detail(FEWEST_SPANS_PER_TRACE, most_merged=1, has_single_rounds=False)
_OUTLINE_SPANS = 34  # the request, its prefill, and its rounds in 32 parts


class SpanBudget:
    """The bucket. It starts full. One thread draws on it, and any may set `per_second`."""

    def __init__(self, per_second: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        """With None, there is no limit."""
        self.per_second = per_second
        self._clock = clock
        self._level = 1.0  # the share of the bucket that is left
        self._filled_at = clock()

    def available(self, priority: Priority) -> float:
        """Return how many spans a trace of this priority may have now."""
        return self._available_above(priority.value)

    def detail_for(self, priority: Priority, most_spans: int) -> Detail:
        """Return the detail of a request. A notable one that cannot have its rounds gets an outline."""
        spans = int(min(self.available(priority), most_spans))
        if spans >= FEWEST_SPANS_PER_TRACE:
            return Detail(spans)
        outline_spans = min(_OUTLINE_SPANS, most_spans)
        if priority is Priority.NOTABLE and self._available_above(_OUTLINE_LEVEL) >= outline_spans:
            return Detail(outline_spans, has_single_rounds=False)
        return TOTALS_ONLY

    def spend(self, spans: int) -> None:
        per_second = self.per_second
        if per_second:
            self._level -= spans / (per_second * _BUCKET_SECONDS)

    def _available_above(self, least_level: float) -> float:
        per_second = self.per_second
        if per_second is None:
            return math.inf
        now = self._clock()
        self._level = min(self._level + (now - self._filled_at) / _BUCKET_SECONDS, 1)
        self._filled_at = now
        if self._level <= least_level:
            return 0
        return (self._level - least_level + _OVERDRAFT) * per_second * _BUCKET_SECONDS
