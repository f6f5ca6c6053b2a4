"""How loaded a replica is: its demand, over the tokens a second that it can commit within the SLO.

`capacity` is the model of a target. `LoadMeter` feeds it with what a target has measured, and gives a `Load`
for the autoscaler and a `Speed` for the router. `DrafterMeter` gives a drafter's `Load`.

A request's *pace* is the seconds that each of its tokens takes while nothing but decoding goes on.
"""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.policies.length import LengthController

WINDOW_SECONDS = 20  # over which rates are measured
_SHORTEST_WINDOW_SECONDS = 2  # so that a replica's first moments give no huge rate
_TYPICAL_REQUESTS = 300  # about how many of the latest requests describe a mean one

_TPOT_AIM = 0.85  # Requests differ, so the mean aims for this share of the SLO's time per output token.
_ALLOWED_SLOWDOWN = 1.5  # over a lone request's latency, when even that misses the aim
_PROMPT_SPREAD = 2  # the mean square of prompts' lengths, over their squared mean
_MOST_PREFILL_SHARE = 0.999  # of the time; at 1 the wait for a prefill would be infinite

DRAIN_SECONDS = 30  # in which a queue should be gone
_LEAST_BUSY_LOAD = 1e-3  # A replica that has a request never reports that it is idle.

_Totals = TypeVar("_Totals")


@dataclass(slots=True)
class Traffic:
    """Counts of what a target has done over some time."""

    arrived: float = 0  # requests
    finished: float = 0  # requests
    missed: float = 0  # requests that finished outside the SLO
    output_tokens: float = 0  # of the finished requests
    committed: float = 0  # tokens, of all requests
    prefills: float = 0
    prefill_tokens: float = 0  # those that were computed, and not found in the cache
    prefill_seconds: float = 0
    too_long: float = 0  # those of `missed` whose own prompt takes longer than the SLO allows
    refused: float = 0  # those of `arrived` that the gateway turned away

    def finish(self, output_tokens: int, missed: bool, is_too_long: bool = False) -> None:
        """Count a request that has finished."""
        self.finished += 1
        self.output_tokens += output_tokens
        if missed:
            self.missed += 1
            if is_too_long:
                self.too_long += 1

    def arrive(self, refused: int = 0) -> None:
        """Count a request, and those that the gateway has turned away since it sent the last."""
        self.arrived += 1 + refused
        self.refused += refused

    def plus(self, other: "Traffic", times: float = 1) -> "Traffic":
        """Return these counts plus `times` the other's."""
        return Traffic(
            arrived=self.arrived + times * other.arrived,
            finished=self.finished + times * other.finished,
            missed=self.missed + times * other.missed,
            output_tokens=self.output_tokens + times * other.output_tokens,
            committed=self.committed + times * other.committed,
            prefills=self.prefills + times * other.prefills,
            prefill_tokens=self.prefill_tokens + times * other.prefill_tokens,
            prefill_seconds=self.prefill_seconds + times * other.prefill_seconds,
            too_long=self.too_long + times * other.too_long,
            refused=self.refused + times * other.refused,
        )

    def since(self, earlier: "Traffic") -> "Traffic":
        """Return what has been counted since an earlier copy of these counts was taken."""
        return self.plus(earlier, times=-1)


@dataclass(frozen=True)
class Capacity:
    """The most that a target can commit within the SLO, and the batch size at which it does."""

    tokens_per_second: float
    batch: int
    # What rules out a larger batch: `tpot`, `ttft`, or `batch` for the engine's own limit. It is
    # `unreachable` if even a lone request misses the SLO, and `unmeasured` before the first request.
    limit: str
    reach: float = 1  # how many times as much it could commit with a full batch, whatever the SLO


def capacity(
    batches: Floats, pace: Floats, prefill_seconds: float, output_tokens: float, slo: Slo
) -> Capacity:
    """Return a target's best throughput over the batch sizes at which it keeps the SLO.

    `batches` are the sizes from 1 up, and `pace` is a request's pace at each. `prefill_seconds` and
    `output_tokens` are those of a mean request.

    In a steady state, each request in the batch is replaced once in `output_tokens` tokens, and each newcomer
    stalls all others with its prefill. So a larger batch commits more tokens a second, but lengthens both the
    time per output token (TPOT) and the time to the first token (TTFT).
    """
    # Every array here is [batches], so its first entry is that of a lone request.
    tpot = pace + (batches - 1) * prefill_seconds / output_tokens
    throughput = batches / (tpot + prefill_seconds / output_tokens)

    # Prefills form an M/G/1 queue. A request is taken to wait in it for twice the mean.
    prefill_share = np.minimum(throughput * prefill_seconds / output_tokens, _MOST_PREFILL_SHARE)
    prefills_ahead = _PROMPT_SPREAD * prefill_share / (1 - prefill_share)
    ttft = prefill_seconds * (1 + prefills_ahead)

    most_tpot = _TPOT_AIM * slo.tpot_ms / 1e3
    if tpot[0] > most_tpot:
        most_tpot = _ALLOWED_SLOWDOWN * tpot[0]
    most_ttft = max(slo.ttft_ms / 1e3, _ALLOWED_SLOWDOWN * ttft[0])
    within_tpot = tpot <= most_tpot
    within_ttft = ttft <= most_ttft
    best = int(np.where(within_tpot & within_ttft, throughput, 0).argmax())

    if tpot[0] > slo.tpot_ms / 1e3 or prefill_seconds > slo.ttft_ms / 1e3:
        limit = "unreachable"
    elif best == len(batches) - 1:
        limit = "batch"
    elif within_ttft[best + 1]:
        limit = "tpot"
    else:
        limit = "ttft"
    reach = float(throughput.max() / throughput[best])
    return Capacity(float(throughput[best]), int(batches[best]), limit, reach)


@dataclass(frozen=True, slots=True)
class Load:
    """What a replica tells the autoscaler, as the flat numbers that Serve wants.

    `offered`, `served` and `queued` are in replicas: 1 is the whole of this replica's capacity.
    """

    offered: float = 0  # by arrivals; it leads `served`, which cannot pass what the replica manages
    served: float = 0
    queued: float = 0  # what it would take to drain the queue in good time
    finished: float = 0  # requests a second, with those that the gateway refused
    missed: float = 0  # those of them that missed the SLO, though more replicas might have met it
    startup_seconds: float = 0  # how long this replica took to start
    most_useful: float = 0  # its share of the replicas that could be used at all; 0 for no limit
    too_long: float = 0  # requests a second that missed the SLO by their own prompts
    too_slow: float = 0  # those that missed it since even a lone request does
    reach: float = 1  # the most that `served` could be, with a full batch

    @property
    def demand(self) -> float:
        return max(self.offered, self.served)


@dataclass(frozen=True, slots=True)
class Speed:
    """What a replica tells the router."""

    token_seconds: float  # the pace of a request that is alone
    token_seconds_per_request: float  # what each other request adds to that
    prefill_token_seconds: float
    output_tokens: float  # of a mean request
    max_batch: int


class _Window(Generic[_Totals]):
    """Readings of running totals over about the last `WINDOW_SECONDS`, from which rates are worked out."""

    def __init__(self, now: float, totals: _Totals) -> None:
        self._times = deque([now])
        self._readings = deque([totals])

    @property
    def oldest(self) -> _Totals:
        return self._readings[0]

    @property
    def newest(self) -> _Totals:
        return self._readings[-1]

    @property
    def seconds(self) -> float:
        """The time from the oldest reading to the newest."""
        return max(self._times[-1] - self._times[0], _SHORTEST_WINDOW_SECONDS)

    def add(self, now: float, totals: _Totals) -> None:
        """Add a reading, and drop the oldest for as long as the others span the window."""
        self._times.append(now)
        self._readings.append(totals)
        while len(self._times) > 2 and now - self._times[1] >= WINDOW_SECONDS:
            self._times.popleft()
            self._readings.popleft()


class LoadMeter:
    """A target's measure of its own load.

    Add to `total` as things happen, and call `measure` every second or so. That also brings `capacity`,
    `demand` and `speed` up to date. `engines` is the number of the replica's data-parallel engines.
    """

    def __init__(self, controller: LengthController, slo: Slo, now: float, engines: int = 1) -> None:
        self.total = Traffic()
        self.capacity = Capacity(0, 0, "unmeasured")
        self.demand = 0.0  # in tokens a second
        self.speed: Speed | None = None
        self._controller = controller
        self.slo = slo
        self._engines = engines
        self._window = _Window(now, Traffic())
        self._typical = Traffic()  # of about the last few hundred requests, however long ago those were
        self._full_since: float | None = None  # of the present time in which requests wait for a place
        self._known_pace: tuple[int, Floats] | None = None  # with the controller's rounds at the time

    def is_too_long(self, prompt_tokens: int) -> bool:
        """Return whether a prompt would miss the SLO even on an idle replica."""
        return bool(self.speed and prompt_tokens * self.speed.prefill_token_seconds > self.slo.ttft_ms / 1e3)

    def measure(self, now: float, ongoing: int, waiting: int) -> Load | None:
        """Return the load, given the requests that the replica has and those of them that are queued.

        It is None while there are requests, but nothing is known yet of what they cost.
        """
        self._take_reading(now)
        if not waiting or ongoing <= self._controller.max_batch * self._engines:
            self._full_since = None
        elif self._full_since is None:
            self._full_since = now
        if not self._controller.cost.rounds and not self.total.prefills:
            return None if ongoing else Load()

        output_tokens = self._mean_output_tokens(ongoing)
        prefill_seconds = self._typical.prefill_seconds / max(self._typical.prefills, 1)
        batches = np.arange(1, self._controller.max_batch + 1, dtype=np.float64)  # [batches]
        pace = self._pace(batches, prefill_seconds)  # [batches]

        engine = capacity(batches, pace, prefill_seconds, output_tokens, self.slo)
        self.capacity = Capacity(
            tokens_per_second=engine.tokens_per_second * self._engines,
            batch=engine.batch * self._engines,
            limit=engine.limit,
            reach=engine.reach,
        )
        self.speed = self._fit_speed(pace, ongoing, output_tokens)

        recent = self._window.newest.since(self._window.oldest)
        self.demand = max(recent.arrived * output_tokens, recent.committed) / self._window.seconds
        return self._load(recent, output_tokens, self._least_served(now, ongoing), waiting)

    def _take_reading(self, now: float) -> None:
        reading = replace(self.total)
        fresh = reading.since(self._window.newest)
        decay = math.exp(-fresh.finished / _TYPICAL_REQUESTS)
        self._typical = fresh.plus(self._typical, times=decay)
        self._window.add(now, reading)

    def _mean_output_tokens(self, ongoing: int) -> float:
        """Return the length of a mean reply.

        The first replies to finish are the short ones. So at first those under way count too, as half done.
        """
        typical = self._typical
        length = typical.output_tokens / typical.finished if typical.finished else 0
        if self.total.finished < _TYPICAL_REQUESTS:
            length = max(length, self.total.committed / max(self.total.finished + ongoing / 2, 1))
        return max(length, 1)

    def _pace(self, batches: Floats, prefill_seconds: float) -> Floats:
        """Return a request's pace at each batch size, under the lengths that the controller has chosen."""
        controller = self._controller
        if not controller.cost.rounds:
            # Every reply so far was one token long, so the prefills are all that counts.
            return np.full_like(batches, prefill_seconds / 100 + 1e-9)
        if self._known_pace is None or self._known_pace[0] != controller.rounds:
            self._known_pace = (controller.rounds, self._estimate_pace(batches))
        return self._known_pace[1]

    def _estimate_pace(self, batches: Floats) -> Floats:
        controller = self._controller
        estimate = controller.model.estimate(controller.tiers)
        paces = estimate.seconds / estimate.tokens / controller.lookup_gains()[:, None]  # [tiers, lengths]
        by_tier = paces[np.arange(len(paces)), controller.chosen()]  # [tiers]
        by_batch = np.interp(batches, controller.tiers, by_tier)  # [batches]
        return np.maximum.accumulate(by_batch)  # A larger batch is never taken to be faster.

    def _fit_speed(self, pace: Floats, ongoing: int, output_tokens: float) -> Speed:
        """Return the pace as a straight line, from a lone request through the present batch size."""
        max_batch = len(pace)
        batch = min(max(ongoing // self._engines, 2), max_batch)
        slowdown = float(pace[batch - 1] - pace[0])
        slope = max(slowdown / max(batch - 1, 1), 0)
        return Speed(
            token_seconds=float(pace[0]),
            token_seconds_per_request=slope / self._engines,
            prefill_token_seconds=self._typical.prefill_seconds / max(self._typical.prefill_tokens, 1),
            output_tokens=output_tokens,
            max_batch=max_batch * self._engines,
        )

    def _least_served(self, now: float, ongoing: int) -> float:
        """Return the load that the replica has for certain, however much its capacity is overrated.

        That happens when other work takes its processor, since the cost model discounts very slow rounds.
        """
        if self._full_since is not None:
            return max(min((now - self._full_since) / WINDOW_SECONDS, 1), _LEAST_BUSY_LOAD)
        return _LEAST_BUSY_LOAD if ongoing else 0.0

    def _load(self, recent: Traffic, output_tokens: float, least_served: float, waiting: int) -> Load:
        """Return the window's traffic as shares of the capacity."""
        seconds = self._window.seconds
        full_rate = self.capacity.tokens_per_second
        load = Load(
            offered=recent.arrived * output_tokens / seconds / full_rate,
            served=max(recent.committed / seconds / full_rate, least_served),
            queued=waiting * output_tokens / DRAIN_SECONDS / full_rate,
            finished=(recent.finished + recent.refused) / seconds,
            missed=(recent.missed - recent.too_long + recent.refused) / seconds,
            too_long=recent.too_long / seconds,
            reach=self.capacity.reach,
        )
        if self.speed is not None and self.speed.token_seconds > self.slo.tpot_ms / 1e3:
            # Neither misses nor hits then say what load is too much, so the capacity has to stand.
            return replace(load, missed=0, too_slow=load.finished - load.too_long, reach=1)
        return load


class DrafterMeter:
    """A drafter's measure of its own load.

    That is its share of time at work against `utilisation`, or of memory in use if that is nearer its limit.
    """

    _FULL_MEMORY_SHARE = 0.8

    def __init__(self, utilisation: float, now: float) -> None:
        self.utilisation = utilisation
        self._window = _Window(now, 0.0)

    def measure(self, now: float, busy_seconds: float, memory_share: float, targets: int) -> Load:
        """Return the load, given all the seconds that it has worked so far and the targets that use it."""
        self._window.add(now, busy_seconds)
        busy_share = (busy_seconds - self._window.oldest) / self._window.seconds
        time_load = busy_share / self.utilisation
        memory_load = memory_share / self._FULL_MEMORY_SHARE
        # A target uses one drafter, so more drafters than targets would stand idle.
        return Load(served=max(time_load, memory_load), most_useful=targets)
