"""A target's demand, and how many tokens a second it can commit within the SLO."""

import math
from collections import deque
from dataclasses import dataclass, fields

import numpy as np

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.policies.length import LengthController

WINDOW_SECONDS = 20  # for rates
_TPOT_AIM = 0.85  # of the SLO, for the mean: requests differ
_SLOWDOWN = 1.5  # allowed over a lone request, when even that misses the SLO
_DRAIN_SECONDS = 30  # in which a queue should be gone
_PROMPT_SPREAD = 2  # mean square over squared mean, of prompts' lengths


@dataclass(slots=True)
class Traffic:
    """Counts over some time."""

    arrived: float = 0
    finished: float = 0
    missed: float = 0  # finished, but outside the SLO
    output_tokens: float = 0  # of the finished
    committed: float = 0
    prefills: float = 0
    prefill_tokens: float = 0  # computed, not cached
    prefill_seconds: float = 0

    def finish(self, output_tokens: int, missed: bool) -> None:
        self.finished, self.missed = self.finished + 1, self.missed + missed
        self.output_tokens += output_tokens

    def plus(self, other: "Traffic", times: float = 1) -> "Traffic":
        return Traffic(*(getattr(self, f.name) + times * getattr(other, f.name) for f in fields(self)))


@dataclass(frozen=True)
class Capacity:
    tokens_per_second: float
    batch: int
    limit: str  # tpot, ttft, batch, or unreachable: even a lone request misses the SLO


def capacity(
    batches: Floats, pace: Floats, prefill_seconds: float, output_tokens: float, slo: Slo
) -> Capacity:
    """`pace` is a request's seconds a token at each batch size, and the next two are a mean request's.

    Each request's prefill stalls the others, so at batch B a token takes `pace + B * prefill / output`.
    """
    tpot = pace + (batches - 1) * prefill_seconds / output_tokens
    rates = batches / (tpot + prefill_seconds / output_tokens)
    share = np.minimum(rates * prefill_seconds / output_tokens, 0.999)  # of the time, spent on prefill
    ttft = prefill_seconds * (
        1 + _PROMPT_SPREAD * share / (1 - share)
    )  # twice the mean wait of an M/G/1 queue
    unreachable = tpot[0] > slo.tpot_ms / 1e3 or prefill_seconds > slo.ttft_ms / 1e3
    aim = _TPOT_AIM * slo.tpot_ms / 1e3
    in_tpot = tpot <= (aim if tpot[0] <= aim else _SLOWDOWN * tpot[0])
    in_ttft = ttft <= max(slo.ttft_ms / 1e3, _SLOWDOWN * ttft[0])
    best = int((rates * (in_tpot & in_ttft)).argmax())
    limit = "batch" if best + 1 == len(batches) else "tpot" if in_ttft[best + 1] else "ttft"
    return Capacity(float(rates[best]), int(batches[best]), "unreachable" if unreachable else limit)


@dataclass(frozen=True, slots=True)
class Load:
    """What a replica tells the autoscaler: flat numbers, as Serve wants them. Loads are in replicas."""

    offered: float = 0  # by arrivals; it leads `served`, which cannot pass what the replica manages
    served: float = 0
    queued: float = 0
    finished: float = 0  # requests a second
    missed: float = 0
    startup_seconds: float = 0
    most_useful: float = 0  # its share of the replicas that could be used at all; 0 for no limit


@dataclass(frozen=True, slots=True)
class Speed:
    """What a replica tells the router."""

    token_seconds: float  # a request's, alone
    token_seconds_per_request: float  # added by each other request
    prefill_token_seconds: float
    output_tokens: float  # of a mean request
    max_batch: int


class LoadMeter:
    """Add to `total` as things happen, and call `measure` every second or so."""

    def __init__(self, controller: LengthController, slo: Slo, now: float, engines: int = 1) -> None:
        self.total, self.capacity, self.demand = Traffic(), Capacity(0, 0, "unmeasured"), 0.0
        self.speed: Speed | None = None
        self._controller, self._slo, self._engines = controller, slo, engines
        self._history = deque([(now, Traffic())])
        self._typical = Traffic()  # of about the last few hundred requests, however long ago

    def measure(self, now: float, ongoing: int, waiting: int) -> Load | None:
        """None while there are requests, but nothing is known yet of what they cost."""
        history, total = self._history, self.total.plus(Traffic())
        fresh = total.plus(history[-1][1], -1)
        self._typical = fresh.plus(self._typical, math.exp(-fresh.finished / 300))
        history.append((now, total))
        while len(history) > 2 and now - history[1][0] >= WINDOW_SECONDS:
            history.popleft()
        recent, seconds = total.plus(history[0][1], -1), max(now - history[0][0], 2)
        if not self._controller.cost.rounds and not total.prefills:
            return None if ongoing else Load()
        typical = self._typical
        output = max(
            typical.output_tokens / typical.finished
            if typical.finished
            else typical.committed / max(ongoing, 1),
            1,
        )
        prefill = typical.prefill_seconds / max(typical.prefills, 1)
        batches, pace = self._pace(prefill)
        each, engines = capacity(batches, pace, prefill, output, self._slo), self._engines
        self.capacity = Capacity(each.tokens_per_second * engines, each.batch * engines, each.limit)
        usual = min(max(ongoing // engines, 2), len(batches))
        slope = max(float(pace[usual - 1] - pace[0]) / max(usual - 1, 1), 0)
        per_token = typical.prefill_seconds / max(typical.prefill_tokens, 1)
        self.speed = Speed(float(pace[0]), slope / engines, per_token, output, len(batches) * engines)
        rate, offered = self.capacity.tokens_per_second, recent.arrived * output
        self.demand = max(offered, recent.committed) / seconds
        return Load(
            offered=offered / seconds / rate,
            served=max(recent.committed / seconds / rate, 1e-3 * bool(ongoing)),
            queued=waiting * output / _DRAIN_SECONDS / rate,
            finished=recent.finished / seconds,
            missed=recent.missed / seconds * (self.capacity.limit != "unreachable"),
        )

    def _pace(self, prefill_seconds: float) -> tuple[Floats, Floats]:
        controller = self._controller
        batches = np.arange(1.0, controller.max_batch + 1)
        if not controller.cost.rounds:  # every reply so far was one token
            return batches, np.full_like(batches, prefill_seconds / 100 + 1e-9)
        paces = controller.cost.seconds(controller.tiers) / controller.acceptance.tokens()[0]
        chosen = paces[np.arange(len(paces)), controller.chosen()]
        return batches, np.maximum.accumulate(np.interp(batches, controller.tiers, chosen))


class DrafterMeter:
    """A drafter's load is its share of time at work, or of memory in use if that is nearer its limit."""

    _FULL = 0.8  # of its memory

    def __init__(self, utilisation: float, now: float) -> None:
        self._utilisation, self._history = utilisation, deque([(now, 0.0)])

    def measure(self, now: float, busy_seconds: float, memory_share: float, targets: int) -> Load:
        history = self._history
        history.append((now, busy_seconds))
        while len(history) > 2 and now - history[1][0] >= WINDOW_SECONDS:
            history.popleft()
        busy = (busy_seconds - history[0][1]) / max(now - history[0][0], 2)
        # A target uses one drafter, so more drafters than targets would stand idle.
        return Load(served=max(busy / self._utilisation, memory_share / self._FULL), most_useful=targets)
