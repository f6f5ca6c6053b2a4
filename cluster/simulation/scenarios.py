"""A family of seeded, synthetic scenarios, on which the scaling policy is tuned and judged.

A scenario is a shape of traffic over time, the sizes of its requests, how its acceptance shifts, and how long
a replica takes to start. Its seed decides where bursts and gaps fall, and every request's time and size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.simulation.traffic import Arrivals

PEAK_ROOM = 1.5

_HOUR = 3600
_DAY = 24 * _HOUR
_LONGEST_PROMPT = 16_000
_LONGEST_REPLY = 16_000

# From each second of a scenario, and a random generator, to the rate of arrivals then, in any unit.
Shape = Callable[[Floats, np.random.Generator], Floats]


@dataclass(frozen=True)
class Sizes:
    """Log-normal numbers of tokens: their means, and the standard deviation of their logarithms."""

    prompt_tokens: float
    output_tokens: float
    spread: float


_CHAT = Sizes(prompt_tokens=1500, output_tokens=500, spread=0.7)
_REASONING = Sizes(prompt_tokens=2000, output_tokens=4000, spread=0.5)
_COMPLETION = Sizes(prompt_tokens=2000, output_tokens=30, spread=0.8)
_DOCUMENTS = Sizes(prompt_tokens=6000, output_tokens=200, spread=0.8)


@dataclass(frozen=True)
class Pattern:
    """One scenario of the family."""

    description: str
    shape: Shape
    sizes: Sizes = _CHAT
    seconds: int = _HOUR
    replicas: int = 8  # that its mean rate keeps busy
    room: float = PEAK_ROOM  # the most replicas that it may have, over those that its busiest minutes need
    startup_seconds: float = 120
    # Acceptance swings from high to low and back in this many seconds.
    mix_period: float = math.inf
    acceptance_falls_at: float = math.inf  # the second from which it is low instead

    def arrivals(self, seed: int, count: float) -> Arrivals:
        """Draw about `count` requests, as a Poisson process whose rate follows the shape."""
        rng = np.random.default_rng(seed)
        seconds = np.arange(self.seconds, dtype=np.float64)
        rates = self.shape(seconds, rng)  # [seconds]
        counts = rng.poisson(count * rates / rates.sum())  # [seconds]
        times = np.sort(np.repeat(seconds, counts) + rng.random(counts.sum()))  # [arrivals]

        def tokens(mean: float, most: int) -> Floats:
            spread = self.sizes.spread
            drawn = rng.lognormal(np.log(mean) - spread**2 / 2, spread, len(times))
            return np.asarray(np.clip(drawn.round(), 1, most))

        return Arrivals(
            seconds=times,
            prompt_tokens=tokens(self.sizes.prompt_tokens, _LONGEST_PROMPT),
            output_tokens=tokens(self.sizes.output_tokens, _LONGEST_REPLY),
        )


def _steady(seconds: Floats, _rng: np.random.Generator) -> Floats:
    return np.ones_like(seconds)


def _wandering(seconds: Floats, rng: np.random.Generator) -> Floats:
    """Return a rate that drifts by about a fifth, with a new course every five minutes."""
    turns = np.arange(0, seconds[-1] + 300, 300)
    return np.asarray(np.exp(np.interp(seconds, turns, rng.normal(0, 0.2, len(turns)))))


def _day(seconds: Floats, rng: np.random.Generator) -> Floats:
    """Return a rate whose afternoon is four times its night, from any time of day."""
    phase = 2 * np.pi * (seconds / _DAY + rng.random())
    return np.asarray(2.5 - 1.5 * np.cos(phase))


def _ramps(seconds: Floats, rng: np.random.Generator) -> Floats:
    """Return a rate that climbs fourfold, holds, and falls again."""
    corners = np.cumsum([0, *rng.uniform(0.5, 1.5, 4)])
    return np.interp(seconds, corners / corners[-1] * seconds[-1], [1, 1, 4, 4, 1])


def _bursts(seconds: Floats, rng: np.random.Generator) -> Floats:
    """Return a low rate, with a burst of 20 to 90 seconds about every three minutes."""
    rates = np.ones_like(seconds)
    for start in rng.uniform(0, seconds[-1], len(seconds) // 180):
        is_inside = (start <= seconds) & (seconds < start + rng.uniform(20, 90))
        rates[is_inside] += rng.lognormal(np.log(5), 0.5)
    return rates


def _spike(seconds: Floats, rng: np.random.Generator) -> Floats:
    """Return one rate, but for a minute at ten times that."""
    start = rng.uniform(0.2, 0.6) * seconds[-1]
    return np.where((start <= seconds) & (seconds < start + 60), 10.0, 1.0)


def _gaps(seconds: Floats, rng: np.random.Generator) -> Floats:
    """Return spells of work of 5 to 15 minutes, between which nothing comes for 2 to 20."""
    rates = np.zeros_like(seconds)
    start = 0.0
    while start < seconds[-1]:
        end = start + rng.uniform(300, 900)
        rates[(start <= seconds) & (seconds < end)] = rng.uniform(0.7, 1.3)
        start = end + np.exp(rng.uniform(np.log(120), np.log(1200)))
    return rates


SCENARIOS = {
    "steady": Pattern("one rate and one acceptance", _steady),
    "wandering": Pattern("a drifting rate, and acceptance that swings", _wandering, mix_period=1800),
    "day": Pattern(
        "a day's cycle of long replies, and acceptance that swings",
        _day,
        sizes=_REASONING,
        seconds=_DAY,
        replicas=6,
        mix_period=8 * _HOUR,
    ),
    "bursts": Pattern(
        "bursts that are shorter than a start-up", _bursts, _COMPLETION, seconds=2 * _HOUR, replicas=4, room=4
    ),
    "tight-bursts": Pattern(
        "such bursts, in bounds that are too tight for them", _bursts, _COMPLETION, mix_period=1800
    ),
    "spike": Pattern("one spike that does not come back", _spike, replicas=4),
    "ramps": Pattern("a fourfold rise and fall", _ramps, mix_period=1800),
    "gaps": Pattern("spells of work between idle gaps", _gaps, seconds=3 * _HOUR, replicas=4),
    "prompts": Pattern("long prompts at a drifting rate", _wandering, _DOCUMENTS, mix_period=1800),
    "fall": Pattern("a sudden fall in acceptance", _steady, _REASONING, acceptance_falls_at=_HOUR / 2),
    "quick-start": Pattern(
        "bursts of chat, with start-ups of 30 s", _bursts, replicas=4, room=4, startup_seconds=30
    ),
    "slow-start": Pattern(
        "ramps, with start-ups of 10 minutes", _ramps, seconds=2 * _HOUR, startup_seconds=600
    ),
}
