"""A simulated target: continuous batching, in which a prefill stalls the requests that are decoding.

All decoding requests advance a round together, and each knows ahead how many rounds it takes. So the clock
jumps from one arrival or finish to the next, and never steps through single rounds.
"""

import bisect
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

import simpy
from simpy.events import ProcessGenerator

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.routing import Backlog

_last_round_of = attrgetter("last_round")


@dataclass(frozen=True)
class Costs:
    """How long a simulated target takes over its work."""

    round_seconds: Callable[[int], float]  # by batch size
    prefill_token_seconds: float
    max_batch: int


@dataclass(slots=True, order=True)
class Request:
    """A simulated request. Its replica fills in `last_round`, `first_token` and `finished`."""

    # The replica's round in which it will finish. This is the first field, so that requests sort by it.
    last_round: float = field(default=0, init=False)
    arrived: float
    prompt_tokens: int
    output_tokens: int
    rounds: int  # that its tokens after the first take
    workload: int = 0  # an index into the workloads: 0 is the easy one, and 1 the hard one
    first_token: float = 0  # the time of that
    finished: float = 0  # the time of its last token

    def meets(self, slo: Slo) -> bool:
        """Return whether it was served within the SLO, once it has finished."""
        return slo.is_met(
            self.first_token - self.arrived, self.finished - self.first_token, self.output_tokens
        )


def _tokens_per_round(request: Request) -> float:
    return (request.output_tokens - 1) / max(request.rounds, 1)


class Replica:
    """A simulated target, which serves what is submitted to it and calls `on_finish` with each request."""

    def __init__(
        self, clock: simpy.Environment, costs: Costs, on_finish: Callable[["Replica", Request], None]
    ) -> None:
        self.backlog = Backlog()
        self.waiting: deque[Request] = deque()
        self.decoding: list[Request] = []  # in order, from the next to finish
        # Running totals.
        self.prefills = 0
        self.prefill_tokens = 0
        self.committed = 0.0

        self._clock = clock
        self._costs = costs
        self._on_finish = on_finish
        self._round = 0
        self._batch_tokens_per_round = 0.0
        self._interruptible = False  # whether it is idle or decoding, and no arrival has yet cut that short
        self._process = clock.process(self._serve())

    def submit(self, request: Request) -> None:
        """Queue a request. If the batch has room, its prefill starts when the present round ends."""
        self.waiting.append(request)
        self.backlog.requests += 1
        self.backlog.prompt_tokens += request.prompt_tokens
        if self._interruptible and len(self.decoding) < self._costs.max_batch:
            self._interruptible = False
            self._process.interrupt()

    def _serve(self) -> ProcessGenerator:
        """Prefill whenever a request waits and the batch has room, and otherwise decode."""
        while True:
            request = self._admit()
            if request is not None:
                yield self._clock.timeout(request.prompt_tokens * self._costs.prefill_token_seconds)
                self._start_decoding(request)
            elif self.decoding:
                yield from self._decode()
            else:
                yield from self._wait_for_arrival()
            while self.decoding and self.decoding[0].last_round <= self._round:
                self._finish(self.decoding.pop(0))

    def _admit(self) -> Request | None:
        """Take the request to prefill now, if there is one: the first to have come, as in vLLM."""
        if self.waiting and len(self.decoding) < self._costs.max_batch:
            return self.waiting.popleft()
        return None

    def _start_decoding(self, request: Request) -> None:
        """Add a request to the batch. Its prefill has just given its first token."""
        request.first_token = self._clock.now
        request.last_round = self._round + request.rounds
        bisect.insort(self.decoding, request, key=_last_round_of)
        self._batch_tokens_per_round += _tokens_per_round(request)
        self.backlog.prompt_tokens -= request.prompt_tokens
        self.prefills += 1
        self.prefill_tokens += request.prompt_tokens
        self.committed += 1

    def _decode(self) -> ProcessGenerator:
        """Run rounds until a request finishes, or to the end of the round in which one arrives."""
        clock = self._clock
        started = clock.now
        rounds = int(self.decoding[0].last_round - self._round)
        round_seconds = self._costs.round_seconds(len(self.decoding))
        self._interruptible = True
        try:
            yield clock.timeout(rounds * round_seconds)
            self._interruptible = False
        except simpy.Interrupt:
            rounds_begun = math.ceil((clock.now - started) / round_seconds)
            rounds = min(rounds_begun, rounds)
            round_ends = started + rounds * round_seconds
            yield clock.timeout(max(round_ends - clock.now, 0))
        self._round += rounds
        self.committed += rounds * self._batch_tokens_per_round

    def _wait_for_arrival(self) -> ProcessGenerator:
        self._interruptible = True
        try:
            yield self._clock.event()  # Nothing triggers it, so only `submit` ends the wait.
        except simpy.Interrupt:
            yield self._clock.timeout(0)  # Let whatever else is due at this instant go first.

    def _finish(self, request: Request) -> None:
        request.finished = self._clock.now
        self._batch_tokens_per_round -= _tokens_per_round(request)
        self.backlog.requests -= 1
        self._on_finish(self, request)


def closed_loop_throughput(costs: Costs, concurrency: int, requests: list[Request]) -> float:
    """Return one replica's output tokens a second, as `foredraft bench` would measure them.

    There are `concurrency` clients, each of which sends a request when its last one is done.
    """
    clock = simpy.Environment()
    unsent = deque(requests)

    def send_next(replica: Replica, _finished: Request | None = None) -> None:
        if unsent:
            replica.submit(unsent.popleft())

    replica = Replica(clock, costs, on_finish=send_next)
    for _ in range(concurrency):
        send_next(replica)
    clock.run()

    output_tokens = sum(request.output_tokens for request in requests)
    seconds = max(request.finished for request in requests)
    return float(output_tokens / seconds)
