"""A fleet's requests: recorded arrivals, scaled up, with a workload mix that shifts."""

from dataclasses import dataclass

import numpy as np

from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.simulation.replica import Request
from foredraft.cluster.simulation.sweeps import Point

_SPREAD_SECONDS = 30  # copies of an arrival are spread this far either side, so that they are not one burst


@dataclass(frozen=True)
class Arrivals:
    seconds: Floats  # from the first, in order
    prompt_tokens: Floats
    output_tokens: Floats


def hard_share(seconds: Floats, period: float) -> Floats:
    """The mix goes from all easy to all hard and back, once a period."""
    return np.asarray((1 - np.cos(2 * np.pi * seconds / period)) / 2)


def rounds_needed(tokens: Floats, point: Point, rng: np.random.Generator) -> Floats:
    """To commit `tokens` more, by the normal limit of a renewal process."""
    survival = np.array([1, *point.survival])
    variance = survival @ (2 * np.arange(len(survival)) + 1) - point.tokens**2
    rounds = rng.normal(tokens / point.tokens, np.sqrt(tokens * max(variance, 0) / point.tokens**3))
    return np.clip(np.ceil(rounds), np.ceil(tokens / len(survival)), tokens)


def make_requests(
    arrivals: Arrivals, scale: float, workloads: tuple[Point, Point], period: float, seed: int
) -> list[Request]:
    rng, end = np.random.default_rng(seed), arrivals.seconds[-1]
    copies = np.repeat(
        np.arange(len(arrivals.seconds)), (scale + rng.random(len(arrivals.seconds))).astype(int)
    )
    times = np.abs(arrivals.seconds[copies] + rng.uniform(-1, 1, len(copies)) * min(_SPREAD_SECONDS, end))
    times = end - np.abs(end - times)  # reflected at both ends
    copies, times = copies[order := times.argsort()], times[order]
    prompts, outputs = (
        np.maximum(tokens[copies], 1) for tokens in (arrivals.prompt_tokens, arrivals.output_tokens)
    )
    hard = rng.random(len(times)) < hard_share(times, period)
    if_easy, if_hard = (rounds_needed(outputs - 1, point, rng) for point in workloads)
    rounds = np.where(hard, if_hard, if_easy)
    columns = (column.astype(int).tolist() for column in (prompts, outputs, rounds, hard))
    return [Request(*row) for row in zip(times.tolist(), *columns, strict=True)]
