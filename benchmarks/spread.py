"""How far a benchmark's runs lie apart."""

import statistics
from collections.abc import Sequence

import numpy as np

_RESAMPLES = 10_000
_FEWEST_TURNS_FOR_AN_INTERVAL = 6


def spread(values: Sequence[float]) -> dict[str, float]:
    """Return the median of some runs' figures, with the least and the most."""
    return {
        "median": statistics.median(values),
        "least": min(values),
        "most": max(values),
        "runs": len(values),
    }


def ratio(seconds: Sequence[float], rival_seconds: Sequence[float]) -> dict[str, object]:
    """Return how many times as fast one side was as its rival, given the time of each on the same turns.

    The interval holds the ratio of the totals with 95% confidence, by a bootstrap over the turns. There is
    none for a handful of turns.
    """
    interval = None
    if len(seconds) >= _FEWEST_TURNS_FOR_AN_INTERVAL:
        turns = np.random.default_rng(0).integers(len(seconds), size=(_RESAMPLES, len(seconds)))
        ratios = np.array(rival_seconds)[turns].sum(axis=1) / np.array(seconds)[turns].sum(axis=1)
        interval = np.percentile(ratios, [2.5, 97.5]).tolist()
    by_turn = [theirs / ours for ours, theirs in zip(seconds, rival_seconds, strict=True)]
    return {"overall": sum(rival_seconds) / sum(seconds), "interval": interval, "by_turn": spread(by_turn)}
