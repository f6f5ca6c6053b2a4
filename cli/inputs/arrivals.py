"""Read a trace of when requests arrived and how long they were, or a window of one.

`arrival_formats` parses a block of rows. This module chooses the blocks, so that a window of a large trace
costs little more than the window does.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from foredraft.cli.inputs.arrival_formats import TraceFormat, detect_format
from foredraft.cli.inputs.files import FileError, streaming
from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.simulation.traffic import Arrivals

StartOption = Annotated[
    float, typer.Option("--start", min=0, help="Skip this many hours from the trace's first request.")
]
HoursOption = Annotated[
    float | None, typer.Option("--hours", min=0, help="Take this many hours of the trace. Default: the rest.")
]

_MAX_DAYS = 2
_MAX_REQUESTS = 2_000_000
_MAX_UNORDERED_ROWS = 4_000_000  # each is parsed twice: to find the first request, and then the window
_FEW_BLOCKS = 8  # a trace of no more is always read whole
_SECONDS_AN_HOUR = 3600
_SECONDS_A_DAY = 86_400


@dataclass(frozen=True)
class _Window:
    """A stretch of time in the trace's own seconds. It holds its start, and not its end."""

    start: float = -math.inf
    end: float = math.inf
    origin: float = -math.inf  # the time of the trace's first request

    @property
    def is_whole(self) -> bool:
        return self.start == -math.inf

    @staticmethod
    def after(origin: float, start_hours: float, hours: float | None) -> "_Window":
        start = origin + start_hours * _SECONDS_AN_HOUR
        end = math.inf if hours is None else start + hours * _SECONDS_AN_HOUR
        return _Window(start, end, origin)


class _OutOfOrderError(Exception):
    """A trace is not in order of time, so none of it can be skipped."""


def read_arrivals(path: Path, start_hours: float = 0, hours: float | None = None) -> Arrivals:
    """Read the requests of `hours` hours, from `start_hours` after the first one, or raise `FileError`.

    The rows may be in any order. The result counts time from the first request that it holds.
    """
    if not 0 <= start_hours < math.inf:
        raise FileError(f"--start is {start_hours:g}; give a number of hours from 0 up")
    if hours is not None and not hours > 0:
        raise FileError(f"--hours is {hours:g}; give a number above 0")

    with streaming(path) as stream:
        trace = detect_format(stream)
        if start_hours == 0 and hours is None:
            requests = _select(trace, map(trace.parse, trace.blocks()), _Window())
        else:
            requests = _read_window(trace, start_hours, hours)

    # By time, and then by length, so that the order of the rows changes nothing.
    order = np.lexsort(requests.T[::-1])
    seconds, prompt_tokens, output_tokens = requests[order].T  # each [requests]
    return Arrivals(seconds - seconds[0], prompt_tokens, output_tokens)


def _read_window(trace: TraceFormat, start_hours: float, hours: float | None) -> Floats:
    marks = _skim(trace)
    if len(marks) > _FEW_BLOCKS and marks == sorted(marks):
        with suppress(_OutOfOrderError):
            return _read_ordered(trace, marks, start_hours, hours)
    origin = _earliest_of_unordered(trace)
    window = _Window.after(origin, start_hours, hours)
    return _select(trace, map(trace.parse, trace.blocks()), window)


def _skim(trace: TraceFormat) -> list[float]:
    """Return the time of each block's first request. An empty block has that of the one after it."""
    marks = []
    next_mark = math.inf
    for seconds in reversed([trace.first_seconds(block) for block in trace.blocks()]):
        if seconds is not None:
            next_mark = seconds
        marks.append(next_mark)
    return marks[::-1]


def _read_ordered(trace: TraceFormat, marks: list[float], start_hours: float, hours: float | None) -> Floats:
    """Read a window from only the blocks that it touches, and one more on either side.

    Those two allow for a log, whose rows are often a little out of order.
    """
    origin = min(block[:, 0].min(initial=math.inf) for block in _parse_ordered(trace, marks, range(2)))
    window = _Window.after(origin, start_hours, hours)
    first = max(bisect_left(marks, window.start) - 2, 0)
    stop = bisect_left(marks, window.end) + 1
    return _select(trace, _parse_ordered(trace, marks, range(first, stop)), window)


def _parse_ordered(trace: TraceFormat, marks: list[float], indices: range) -> Iterator[Floats]:
    """Yield these blocks' requests. Raises `_OutOfOrderError` at one that belongs over a block away."""
    bounds = [-math.inf, *marks, math.inf, math.inf]  # entry i is the start of the block before block i
    for index, block in islice(enumerate(trace.blocks()), indices.start, indices.stop):
        requests = trace.parse(block)
        seconds = requests[:, 0]
        if np.any(seconds < bounds[index]) or np.any(seconds > bounds[index + 3]):
            raise _OutOfOrderError
        yield requests


def _earliest_of_unordered(trace: TraceFormat) -> float:
    earliest = math.inf
    rows = 0
    for requests in map(trace.parse, trace.blocks()):
        earliest = requests[:, 0].min(initial=earliest)
        rows += len(requests)
        if rows > _MAX_UNORDERED_ROWS:
            raise FileError(
                f"has over {_MAX_UNORDERED_ROWS:,} rows that are not in order of time; sort them, so that "
                "--start and --hours can find their part"
            )
    return earliest


def _select(trace: TraceFormat, blocks: Iterable[Floats], window: _Window) -> Floats:
    """Return the requests in the window that did not fail. Raises as soon as they are beyond a limit."""
    kept = []  # each [requests, 3]
    count = 0
    first = math.inf
    last = -math.inf
    latest_of_all = -math.inf
    for requests in blocks:
        seconds, _, output_tokens = requests.T
        is_wanted = (window.start <= seconds) & (seconds < window.end)
        if trace.marks_failures:
            is_wanted &= output_tokens > 0
        kept.append(requests[is_wanted])
        count += len(kept[-1])
        first = seconds[is_wanted].min(initial=first)
        last = seconds[is_wanted].max(initial=last)
        latest_of_all = seconds.max(initial=latest_of_all)
        _require_within_limits(count, last - first, window)

    if first < last:
        return np.concatenate(kept)
    if window.is_whole or latest_of_all == -math.inf:
        raise FileError("needs arrivals at two different times at least")
    if latest_of_all < window.start:
        hours = (latest_of_all - window.origin) / _SECONDS_AN_HOUR
        raise FileError(f"ends {hours:,.2f} hours after its first request; give a --start below that")
    raise FileError("needs arrivals at two different times in the window; change --start or raise --hours")


def _require_within_limits(count: int, seconds: float, window: _Window) -> None:
    where = "" if window.is_whole else " in the window"
    advice = (
        f"at most {_MAX_DAYS} days and {_MAX_REQUESTS:,} requests are read, so choose a shorter part with "
        "--start and --hours"
    )
    if seconds > _MAX_DAYS * _SECONDS_A_DAY:
        raise FileError(f"spans over {_MAX_DAYS} days{where}; {advice}, or check the unit of its times")
    if count > _MAX_REQUESTS:
        raise FileError(f"has too many requests{where}; {advice}")
