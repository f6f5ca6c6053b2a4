"""A fleet's requests: recorded arrivals, scaled up, in a mix of two workloads that shifts with time.

The *easy* workload has many of its drafts accepted, and the *hard* one few.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.simulation.replica import Request
from foredraft.cluster.simulation.sweeps import Point

_SPREAD_SECONDS = 30  # Copies of an arrival are spread this far either side, so that they are not one burst.


@dataclass(frozen=True)
class Arrivals:
    """A recording of real requests. Each array is [arrivals]."""

    seconds: Floats  # since the first, in order
    prompt_tokens: Floats
    output_tokens: Floats


def hard_share(seconds: Floats, period: float) -> Floats:
    """Return the share of requests that are hard at each time. It goes from 0 to 1 and back in a period."""
    phase = 2 * np.pi * seconds / period
    return np.asarray((1 - np.cos(phase)) / 2)


def rounds_needed(tokens: Floats, point: Point, rng: np.random.Generator) -> Floats:
    """Draw the number of rounds in which each request commits its number of `tokens`.

    Rounds form a renewal process. If a round's tokens have mean m and variance v, the rounds that n tokens
    take are close to normal, with mean n / m and variance n v / m^3. So no single round has to be drawn.
    """
    # Entry n is the probability that a round commits more than n tokens.
    survival = np.array([1, *point.survival])  # [length + 1]
    # A count's mean square is the sum of (2n + 1) P(count > n).
    mean_square = survival @ (2 * np.arange(len(survival)) + 1)
    variance = max(mean_square - point.tokens**2, 0)
    rounds = rng.normal(tokens / point.tokens, np.sqrt(tokens * variance / point.tokens**3))  # [requests]
    if_all_accepted = np.ceil(tokens / len(survival))  # [requests]
    return np.asarray(np.clip(np.ceil(rounds), if_all_accepted, tokens))


def make_requests(
    arrivals: Arrivals, scale: float, workloads: tuple[Point, Point], period: float, seed: int
) -> list[Request]:
    """Return about `scale` requests for each arrival, in order of time.

    `workloads` are the easy one and the hard one, between which the mix swings once in `period` seconds.
    """
    rng = np.random.default_rng(seed)
    times, originals = _copy_arrivals(arrivals.seconds, scale, rng)
    copies = Arrivals(times, arrivals.prompt_tokens[originals], arrivals.output_tokens[originals])
    return as_requests(copies, workloads, hard_share(times, period), rng)


def as_requests(
    arrivals: Arrivals, workloads: tuple[Point, Point], hard_chance: Floats | float, rng: np.random.Generator
) -> list[Request]:
    """Return one request for each arrival, at its own time. Each has its own chance of being hard."""
    # Every array here is [requests].
    prompt_tokens = np.maximum(arrivals.prompt_tokens, 1)
    output_tokens = np.maximum(arrivals.output_tokens, 1)
    is_hard = rng.random(len(arrivals.seconds)) < hard_chance
    easy, hard = workloads
    decoded_tokens = output_tokens - 1  # The prefill gives the first.
    rounds_if_easy = rounds_needed(decoded_tokens, easy, rng)
    rounds_if_hard = rounds_needed(decoded_tokens, hard, rng)
    rounds = np.where(is_hard, rounds_if_hard, rounds_if_easy)

    # There may be millions, so `map` makes them from one list for each field, in the fields' order.
    requests = map(
        Request,
        arrivals.seconds.tolist(),
        prompt_tokens.astype(int).tolist(),
        output_tokens.astype(int).tolist(),
        rounds.astype(int).tolist(),
        is_hard.astype(int).tolist(),
    )
    return list(requests)


def _copy_arrivals(
    seconds: Floats, scale: float, rng: np.random.Generator
) -> tuple[Floats, NDArray[np.intp]]:
    """Return the times of about `scale` copies of each arrival, in order, and the index of each original."""
    # Rounding at random keeps the mean of a fractional scale.
    copies = (scale + rng.random(len(seconds))).astype(int)  # [arrivals]
    originals = np.repeat(np.arange(len(seconds)), copies)  # [requests]

    end = seconds[-1]
    shifts = rng.uniform(-1, 1, len(originals)) * min(_SPREAD_SECONDS, end)  # [requests]
    # A copy that falls outside the recording is reflected back, first at its start and then at its end.
    times = np.abs(seconds[originals] + shifts)
    times = end - np.abs(end - times)

    order = times.argsort()
    return times[order], originals[order]
