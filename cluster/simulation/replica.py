"""A simulated target: continuous batching, in which a prefill stalls the requests that are decoding.

All decoding requests advance a round together, so it jumps from one arrival or finish to the next.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import simpy

from foredraft.cluster.policies.routing import Backlog


@dataclass(frozen=True)
class Costs:
    round_seconds: Callable[[int], float]  # by batch size
    prefill_token_seconds: float
    max_batch: int


@dataclass(slots=True, order=True)
class Request:
    last_round: float = field(default=0, init=False)
    arrived: float
    prompt_tokens: int
    output_tokens: int
    rounds: int  # that its tokens after the first take
    workload: int = 0
    first_token: float = 0
    finished: float = 0


class Replica:
    def __init__(
        self, clock: simpy.Environment, costs: Costs, on_finish: Callable[["Replica", Request], None]
    ) -> None:
        self.backlog, self.waiting = Backlog(), deque[Request]()
        self.decoding: list[Request] = []
        self.prefills = self.prefill_tokens = 0
        self.committed = 0.0
        self._clock, self._costs, self._on_finish = clock, costs, on_finish
        self._round, self._tokens_a_round = 0, 0.0
        self._interruptible = False
        self._process = clock.process(self._serve())

    def submit(self, request: Request) -> None:
        self.waiting.append(request)
        self.backlog.requests += 1
        self.backlog.prompt_tokens += request.prompt_tokens
        if self._interruptible and len(self.decoding) < self._costs.max_batch:
            self._interruptible = False
            self._process.interrupt()

    def _serve(self) -> Generator[Any, None, None]:
        clock, costs = self._clock, self._costs
        while True:
            if self.waiting and len(self.decoding) < costs.max_batch:
                request = self.waiting.popleft()
                yield clock.timeout(request.prompt_tokens * costs.prefill_token_seconds)
                self._start(request)
            else:
                yield from self._decode()
            while self.decoding and self.decoding[0].last_round <= self._round:
                request = heapq.heappop(self.decoding)
                self._tokens_a_round -= (request.output_tokens - 1) / max(request.rounds, 1)
                self.backlog.requests, request.finished = self.backlog.requests - 1, clock.now
                self._on_finish(self, request)

    def _start(self, request: Request) -> None:
        request.first_token, request.last_round = self._clock.now, self._round + request.rounds
        heapq.heappush(self.decoding, request)
        self._tokens_a_round += (request.output_tokens - 1) / max(request.rounds, 1)
        self.backlog.prompt_tokens -= request.prompt_tokens
        self.prefills, self.prefill_tokens = self.prefills + 1, self.prefill_tokens + request.prompt_tokens
        self.committed += 1

    def _decode(self) -> Generator[Any, None, None]:
        """Until a request finishes, or to the end of the round in which one arrives."""
        clock, started, rounds, seconds = self._clock, self._clock.now, 0, 1.0
        if self.decoding:
            rounds = int(self.decoding[0].last_round - self._round)
            seconds = self._costs.round_seconds(len(self.decoding))
        self._interruptible = True
        try:
            yield clock.timeout(rounds * seconds) if rounds else clock.event()
            self._interruptible = False
        except simpy.Interrupt:
            rounds = min(math.ceil((clock.now - started) / seconds), rounds)
            yield clock.timeout(max(started + rounds * seconds - clock.now, 0))
        self._round += rounds
        self.committed += rounds * self._tokens_a_round


def closed_loop_throughput(costs: Costs, concurrency: int, requests: list[Request]) -> float:
    """Output tokens a second, as `foredraft bench` measures them: each client sends when its last is done."""
    clock, unsent = simpy.Environment(), iter(requests)

    def send_next(*finished: Any) -> None:
        if request := next(unsent, None):
            replica.submit(request)

    replica = Replica(clock, costs, send_next)
    for _ in range(concurrency):
        send_next()
    clock.run()
    return float(
        sum(request.output_tokens for request in requests) / max(request.finished for request in requests)
    )
