"""Confidence intervals for throughputs and their ratios. Each adds up two kinds of noise.

The first is within a run. Requests in flight together share the engine's steps, so their times are not
independent. A run is therefore cut into *blocks* of consecutive requests, each at least as large as the
concurrency, and only whole blocks are taken as independent. This is the method of batch means. The jackknife
turns the blocks into a standard error of the throughput's logarithm, and Student's t turns that into an
interval.

Every setting gets the same requests in the same order. So a ratio compares block with block, and what a
block's prompts cost both settings alike cancels out.

The second is *drift* from one deployment to the next, which no run shows by itself. Plain decoding is
measured both before and after the other settings, and every interval is widened by the gap between those
results.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, geometric_mean, stdev

from foredraft.cli.load import Sample

CONFIDENCE = 0.95
# Student's t at that confidence, two-sided, by the number of blocks.
_T_BY_BLOCKS = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571, 7: 2.447, 8: 2.365, 9: 2.306, 10: 2.262}


@dataclass(frozen=True)
class Block:
    """Consecutive requests of one run."""

    tokens: int  # of their replies
    seconds: float  # each one's time from being sent to its last token, added up


@dataclass(frozen=True)
class Measured:
    """A positive figure, and how sure it is."""

    value: float
    margin: float | None  # half of the interval of the figure's logarithm; None if that is unknown

    @property
    def low(self) -> float | None:
        """The lower end of the interval."""
        return None if self.margin is None else self.value * math.exp(-self.margin)

    @property
    def high(self) -> float | None:
        """The upper end of the interval."""
        return None if self.margin is None else self.value * math.exp(self.margin)

    def describe(self, digits: int, unit: str = "") -> str:
        """Return text such as `1.52x (1.40-1.65)`, or `1.52x (?)` if the interval is unknown."""
        interval = "?" if self.margin is None else f"{self.low:,.{digits}f}-{self.high:,.{digits}f}"
        return f"{self.value:,.{digits}f}{unit} ({interval})"


def blocks_of(samples: Sequence[Sample], concurrency: int) -> list[Block]:
    """Cut a run's replies, in the order in which they were asked for, into blocks of nearly one size."""
    count = max(len(samples) // concurrency, 1)
    count = min(count, max(_T_BY_BLOCKS))
    bounds = [index * len(samples) // count for index in range(count + 1)]
    blocks = []
    for start, end in pairwise(bounds):
        tokens = sum(sample.tokens for sample in samples[start:end])
        seconds = sum(sample.last_token_seconds for sample in samples[start:end])
        blocks.append(Block(tokens, seconds))
    return blocks


def throughput_margin(blocks: Sequence[Block]) -> float | None:
    """Return the margin of a run's throughput, or None if it has too few blocks."""
    if len(blocks) not in _T_BY_BLOCKS:
        return None
    return _jackknife_margin(_log_speeds_without_each(blocks))


def ratio_margin(blocks: Sequence[Block], other_blocks: Sequence[Block]) -> float | None:
    """Return the margin of one run's throughput over another's, or None if their blocks do not pair up."""
    if len(blocks) not in _T_BY_BLOCKS or len(blocks) != len(other_blocks):
        return None
    pairs = zip(_log_speeds_without_each(blocks), _log_speeds_without_each(other_blocks), strict=True)
    return _jackknife_margin([speed - other_speed for speed, other_speed in pairs])


def with_drift(margin: float | None, repeated_throughputs: Sequence[float]) -> float | None:
    """Widen a margin by the range of one setting's throughputs over several deployments."""
    if margin is None or len(repeated_throughputs) < 2:
        return None
    return margin + math.log(max(repeated_throughputs) / min(repeated_throughputs))


def mean_of(estimates: Sequence[Measured]) -> Measured:
    """Return the geometric mean of some figures, with the mean of their margins.

    The margins would shrink if the figures were independent. But they come from one replica, and often from
    the same prompts, so their errors are taken to point the same way.
    """
    value = geometric_mean(estimate.value for estimate in estimates)
    margins = [estimate.margin for estimate in estimates if estimate.margin is not None]
    return Measured(value, fmean(margins) if len(margins) == len(estimates) else None)


def _log_speeds_without_each(blocks: Sequence[Block]) -> list[float]:
    """Return, for each block, the logarithm of a request's speed in all the others.

    The throughput is that speed times the requests in flight, so the two have the same relative error.
    """
    tokens = sum(block.tokens for block in blocks)
    seconds = sum(block.seconds for block in blocks)
    return [math.log((tokens - block.tokens) / (seconds - block.seconds)) for block in blocks]


def _jackknife_margin(figures_without_each: Sequence[float]) -> float:
    count = len(figures_without_each)
    standard_error = stdev(figures_without_each) * (count - 1) / math.sqrt(count)
    return _T_BY_BLOCKS[count] * standard_error
