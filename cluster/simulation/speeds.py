"""The cost model for sizing: from a replica's throughput at a few batch sizes, to its costs at all of them.

A request's *pace* is the seconds that each of its tokens takes while nothing but decoding goes on. Between
two measured batch sizes it follows a power of the batch size, as in the model that targets learn live.
Beyond them it grows in a straight line, which is a guess, and `Guesses` say how hopeful a one.
"""

from dataclasses import dataclass

import numpy as np

from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.simulation.replica import Costs
from foredraft.cluster.simulation.sweeps import Point

FIXED_SHARE = 0.7  # of a round's time that is the same for any batch, where only one size was measured
ASSUMED_BATCH = 16  # of a measurement that does not say
PREFILL_SPEED = 10  # over plain decoding's throughput at that batch, where nothing says
_MOST_PREFILL_SHARE = 0.5  # of the time that a measured throughput is taken to have spent on prompts


@dataclass(frozen=True)
class Guesses:
    """One way to fill in what was not measured."""

    batch_factor: float = 1  # on an assumed batch size
    prefill_factor: float = 1  # on an assumed time to prefill
    # From -1, by which throughput never passes what was measured, to 1, by which larger batches are free.
    hope_beyond: float = 0


LIKELY = Guesses()
HOPEFUL = Guesses(batch_factor=0.5, prefill_factor=0.5, hope_beyond=0.5)
WARY = Guesses(batch_factor=2, prefill_factor=2, hope_beyond=-1)


@dataclass(frozen=True)
class Speeds:
    """What is known of one replica's speed, on one workload."""

    throughputs: dict[int, float]  # output tokens a second, by batch size
    prefill_token_seconds: float
    is_prefill_assumed: bool = False
    is_batch_assumed: bool = False
    prompt_ratio: float = 0  # the prompt tokens for each output token whose time `throughputs` include
    survival: tuple[float, ...] = ()  # of drafts, where that is known
    is_estimate: bool = False  # `throughputs` are a target's own estimates, which go beyond what it has run
    largest_run: int | None = None  # the batch size that it has, if that is known

    @property
    def measured_batches(self) -> tuple[int, int] | None:
        """The least and the greatest batch size that were measured, or None if that is not known."""
        if self.is_estimate:
            return None if self.largest_run is None else (1, self.largest_run)
        return None if self.is_batch_assumed else (min(self.throughputs), max(self.throughputs))

    def prefill_seconds(self, guesses: Guesses = LIKELY) -> float:
        """Return the time to prefill one token. A guess is kept to what the measurements leave room for."""
        seconds = self.prefill_token_seconds
        if not self.is_prefill_assumed:
            return seconds
        seconds *= guesses.prefill_factor
        if self.prompt_ratio:
            return min(seconds, _MOST_PREFILL_SHARE / (self.prompt_ratio * max(self.throughputs.values())))
        return seconds

    def pace(self, max_batch: int, guesses: Guesses = LIKELY) -> Floats:
        """Return the pace at each batch size from 1 up, as [batches]."""
        known = np.array(sorted(self.throughputs), np.float64)
        seconds_a_token = np.array([1 / self.throughputs[int(batch)] for batch in known])
        if self.is_batch_assumed:
            known = known * guesses.batch_factor
        batches = np.arange(1, max_batch + 1, dtype=np.float64)
        # These times include the stalls for prompts, which are taken out at the end.
        times = known * seconds_a_token
        curve = np.exp(np.interp(np.log(batches), np.log(known), np.log(times)))

        low_share = _fixed_share(known[:2], times[:2], at=0)
        curve = np.where(batches < known[0], _line(batches, known[0], times[0], low_share), curve)
        last = self.largest_run if self.is_estimate and guesses.hope_beyond < 0 else None
        if last is not None and last < max_batch:
            curve = np.maximum(curve, curve[last - 1] * batches / last)
        high_share = _fixed_share(known[-2:], times[-2:], at=-1)
        high_share += guesses.hope_beyond * (1 - high_share if guesses.hope_beyond > 0 else high_share)
        curve = np.where(batches > known[-1], _line(batches, known[-1], times[-1], high_share), curve)

        stalls = batches * self.prompt_ratio * self.prefill_seconds(guesses)
        pace: Floats = np.maximum.accumulate(np.maximum(curve - stalls, (1 - _MOST_PREFILL_SHARE) * curve))
        return pace

    def costs(self, max_batch: int, guesses: Guesses = LIKELY) -> tuple[Costs, Point]:
        """Return the costs of a simulated replica, with the acceptance that its rounds are drawn from."""
        acceptance = Point(tokens_per_second=0, survival=self.survival)
        round_seconds = [0.0, *(self.pace(max_batch, guesses) * acceptance.tokens).tolist()]  # by batch size
        return Costs(round_seconds.__getitem__, self.prefill_seconds(guesses), max_batch), acceptance


def assumed_prefill_seconds(plain_throughputs: dict[int, float]) -> float:
    """Return the time to prefill one token, for want of a measurement, from plain decoding's throughput."""
    nearest = min(plain_throughputs, key=lambda batch: abs(np.log(batch / ASSUMED_BATCH)))
    return 1 / (PREFILL_SPEED * plain_throughputs[nearest])


def _fixed_share(batches: Floats, times: Floats, at: int) -> float:
    """Return the share of the time `at` one of two batch sizes that the line through both leaves at none."""
    if len(batches) < 2:
        return FIXED_SHARE
    slope = (times[1] - times[0]) / (batches[1] - batches[0])
    return float(np.clip(1 - slope * batches[at] / times[at], 0, 1))


def _line(batches: Floats, batch: float, time: float, fixed_share: float) -> Floats:
    return time * (fixed_share + (1 - fixed_share) * batches / batch)
