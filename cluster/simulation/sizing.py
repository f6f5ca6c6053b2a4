"""Find the smallest fixed fleet that keeps the SLO, by replaying requests on simulated replicas.

A trace is replayed whole. At a steady rate, a large fleet is replayed as one *cell*, with a share of it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from foredraft.cluster.config import Limits, Slo
from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.policies.capacity import Capacity, capacity
from foredraft.cluster.policies.history import typical_demand
from foredraft.cluster.simulation.replay import Offered, Served, replay
from foredraft.cluster.simulation.rivals import fewest_replicas
from foredraft.cluster.simulation.speeds import HOPEFUL, LIKELY, WARY, Guesses, Speeds
from foredraft.cluster.simulation.traffic import Arrivals, rounds_needed

SIZE_SPREAD = 0.5  # the standard deviation of the logarithm of a request's tokens, at a steady rate
_STEADY_REQUESTS = 200_000  # in a replay at a steady rate
_LEAST_CELL = 4  # replicas
_MOST_CELL = 32
_GENERATIONS = 40  # A replay at a steady rate fills and empties each batch at least this often.
_BURST_SECONDS = 10  # over which a trace's rate is counted, for the search's first guess
_MOST_TOO_LONG = 0.5  # of the prompts; with more, a fleet for the rest would be no answer
_MOST_REPLICAS = 8192  # in a replay


@dataclass(frozen=True)
class SteadyRate:
    """Requests that come at random, at one mean rate, with log-normal numbers of tokens."""

    per_second: float
    prompt_tokens: float
    output_tokens: float

    def arrivals(self, count: int, rng: np.random.Generator) -> Arrivals:
        def tokens(mean: float) -> Floats:
            return np.maximum(rng.lognormal(np.log(mean) - SIZE_SPREAD**2 / 2, SIZE_SPREAD, count).round(), 1)

        seconds = rng.exponential(1 / self.per_second, count).cumsum()
        return Arrivals(seconds, tokens(self.prompt_tokens), tokens(self.output_tokens))


@dataclass(frozen=True)
class Sizing:
    """What a fleet of one kind of replica needs."""

    replicas: int | None  # None if no fleet comes near the SLO
    fewest: int | None  # under the hopeful guesses
    most: int | None  # under the wary ones, in which None means that no fleet might do
    capacity: Capacity  # of one replica
    attainment: float = 0  # in the replay
    too_long: float = 0  # the share of requests whose own prompt takes longer than the SLO allows


def mean_rate(arrivals: Arrivals) -> SteadyRate:
    """Return a trace's mean rate and its mean request."""
    return SteadyRate(
        per_second=len(arrivals.seconds) / float(arrivals.seconds[-1] - arrivals.seconds[0]),
        prompt_tokens=max(float(arrivals.prompt_tokens.mean()), 1),
        output_tokens=max(float(arrivals.output_tokens.mean()), 1),
    )


def capacity_of(speeds: Speeds, rate: SteadyRate, max_batch: int, slo: Slo, guesses: Guesses) -> Capacity:
    """Return what one replica serves within the SLO, as a live target would calculate it."""
    return capacity(
        batches=np.arange(1, max_batch + 1, dtype=np.float64),
        pace=speeds.pace(max_batch, guesses),
        prefill_seconds=rate.prompt_tokens * speeds.prefill_seconds(guesses),
        output_tokens=rate.output_tokens,
        slo=slo,
    )


def slowest(workloads: list[Speeds], rate: SteadyRate, max_batch: int, slo: Slo) -> Speeds:
    """Return the workload of which a replica serves least, which is the one to size for."""
    return min(workloads, key=lambda speeds: _tokens_per_second(speeds, rate, max_batch, slo, LIKELY))


def size_fleet(
    workloads: list[Speeds], traffic: SteadyRate | Arrivals, max_batch: int, slo: Slo, limits: Limits
) -> Sizing:
    """Size a fleet for the slowest of the workloads that were measured.

    That comes from replays. The ends of the range scale it by the calculated capacity under other guesses.
    """
    rate = traffic if isinstance(traffic, SteadyRate) else mean_rate(traffic)
    speeds = slowest(workloads, rate, max_batch, slo)
    likely = capacity_of(speeds, rate, max_batch, slo, LIKELY)
    demand = rate.per_second * rate.output_tokens  # in tokens a second
    hopeful = max(_tokens_per_second(each, rate, max_batch, slo, HOPEFUL) for each in workloads)
    if not _tokens_per_second(speeds, rate, max_batch, slo, LIKELY):
        return Sizing(None, math.ceil(demand / hopeful) if hopeful else None, None, likely)

    rng = np.random.default_rng(0)
    mean_need = demand / likely.tokens_per_second
    if isinstance(traffic, SteadyRate):
        cell = min(max(_STEADY_REQUESTS / (_GENERATIONS * likely.batch), _LEAST_CELL), _MOST_CELL)
        cells = max(mean_need / cell, 1)
        arrivals = replace(traffic, per_second=traffic.per_second / cells).arrivals(_STEADY_REQUESTS, rng)
    else:
        cells = 1
        arrivals = traffic
    trial = _Trial(speeds, arrivals, max_batch, slo, limits, rng)
    # If long prompts alone break the SLO, the fleet is sized for the other requests.
    too_long = trial.too_long
    goal = slo.attainment if too_long < 1 - slo.attainment else slo.attainment * (1 - too_long)
    guess = _typical_rate(arrivals) * rate.output_tokens / likely.tokens_per_second
    cell_need, attainment = trial.need(goal, guess) if too_long < _MOST_TOO_LONG else (None, 0)
    if cell_need is None:
        return Sizing(None, None, None, likely, attainment, too_long)

    # A replay is too short to show that a queue grows without end, if the SLO is loose.
    need = max(cells * cell_need, mean_need / likely.reach)
    wary = min(_tokens_per_second(each, rate, max_batch, slo, WARY) for each in workloads)
    return Sizing(
        replicas=math.ceil(need),
        fewest=math.ceil(need * min(likely.tokens_per_second / hopeful, 1)) if hopeful else math.ceil(need),
        most=math.ceil(need * max(likely.tokens_per_second / wary, 1)) if wary else None,
        capacity=likely,
        attainment=attainment,
        too_long=too_long,
    )


def _tokens_per_second(speeds: Speeds, rate: SteadyRate, max_batch: int, slo: Slo, guesses: Guesses) -> float:
    """Return a replica's capacity, or 0 if even a lone request's tokens come too slowly."""
    if rate.output_tokens > 1 and speeds.pace(1, guesses)[0] > slo.tpot_ms / 1e3:
        return 0
    return capacity_of(speeds, rate, max_batch, slo, guesses).tokens_per_second


def _typical_rate(arrivals: Arrivals) -> float:
    """Return the requests a second among which a mean request arrives."""
    _, counts = np.unique(arrivals.seconds // _BURST_SECONDS, return_counts=True)
    return typical_demand(counts / _BURST_SECONDS, np.ones(len(counts)))


class _Trial:
    """Some requests and one kind of replica, on which fleets of several sizes are tried."""

    def __init__(
        self,
        speeds: Speeds,
        arrivals: Arrivals,
        max_batch: int,
        slo: Slo,
        limits: Limits,
        rng: np.random.Generator,
    ) -> None:
        self._slo = slo
        self._limits = limits
        costs, acceptance = speeds.costs(max_batch)
        self._round_seconds = np.array([costs.round_seconds(batch) for batch in range(max_batch + 1)])
        self._later_tokens = np.maximum(arrivals.output_tokens - 1, 0)  # The prefill gives the first.
        self._work = Offered(
            arrived=np.ascontiguousarray(arrivals.seconds),
            prefill_seconds=np.maximum(arrivals.prompt_tokens, 1) * costs.prefill_token_seconds,
            rounds=rounds_needed(self._later_tokens, acceptance, rng).astype(np.int64),
        )
        self.too_long = float(np.mean(self._work.prefill_seconds > slo.ttft_ms / 1e3))

    def need(self, goal: float, guess: float) -> tuple[float | None, float]:
        """Return the replicas that attain the goal, as a fraction, and what the next whole number attains.

        The first is None if no fleet does.
        """
        work = self._work
        first_token = work.arrived + work.prefill_seconds
        each_alone = self._attainment(Served(first_token, first_token + work.rounds * self._round_seconds[1]))
        if each_alone < goal:
            return None, each_alone
        attained = {0: 0.0}

        def is_enough(replicas: int) -> bool:
            room = self._limits.room(places=replicas * (len(self._round_seconds) - 1))
            attained[replicas] = self._attainment(replay(work, self._round_seconds, replicas, room))
            return attained[replicas] >= goal

        replicas = fewest_replicas(is_enough, math.ceil(guess), _MOST_REPLICAS)
        if attained[replicas] < goal:
            return None, attained[replicas]
        # The share that misses falls about exponentially with the replicas.
        shares = np.minimum([attained[replicas - 1], attained[replicas], goal], 1 - 1e-6)
        too_few, enough, wanted = -np.log1p(-shares)
        part = float(np.interp(wanted, [too_few, enough], [0, 1]))
        return replicas - 1 + max(part, 0.01), attained[replicas]

    def _attainment(self, served: Served) -> float:
        meets_ttft = served.first_token <= self._work.arrived + self._slo.ttft_ms / 1e3
        meets_tpot = served.finished <= served.first_token + self._later_tokens * self._slo.tpot_ms / 1e3
        return float(np.mean(meets_ttft & meets_tpot))
