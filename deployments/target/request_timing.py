"""When each request arrives, gets its first token and ends, for the policies and the metrics.

First tokens are read from the engine's round records, since an unstreamed reply shows none until its end.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from foredraft.telemetry.guard import Guard
from foredraft.telemetry.records import Step
from foredraft.telemetry.tracing.gathered import RequestTrace

_NANOSECONDS_PER_SECOND = 1e9

logger = logging.getLogger(__name__)


class Observer(Protocol):
    """Something that learns from every engine step and every reply: the policies, or the metrics."""

    def on_step(self, step: Step) -> None: ...

    def on_reply(
        self, ttft: float, decoding: float, tokens: int, sequences: int, prefill_tokens: int = 0
    ) -> None:
        """Take a reply's seconds until and after its first token, and its tokens over all its sequences.

        `prefill_tokens` is the number of its prompt's tokens that were not in the cache.
        """


@dataclass(eq=False)
class TimedRequest:
    """One request that is being timed."""

    trace: RequestTrace
    on_first_token: Callable[[], object]  # called on the thread that reads the rounds
    refused: int = 0  # requests that arrived with it, and that the gateway turned away
    first_token_ns: int = 0  # 0 until it has one
    has_ended: bool = False


class RequestTimer:
    """The timer of a target's requests, which passes their times and every step on to the observers."""

    def __init__(self, on_arrival: Callable[[int], None], observers: list[Observer]) -> None:
        self._on_arrival = on_arrival
        self._observers = observers  # shared with the caller, who may add more
        self._prefilling: dict[str, TimedRequest] = {}  # by the engine's id of each sequence
        self._guard = Guard(logger, "The policies or the metrics missed a step or a reply")

    def add_sequence(self, request: TimedRequest, sequence: str) -> None:
        """Note a sequence that is about to enter the engine. A request arrives with its first."""
        if request.has_ended:  # its client left while its prompt was being read
            return
        if not request.trace.choices:
            self._on_arrival(1 + request.refused)
        self._prefilling[sequence] = request

    def on_step(self, step: Step) -> None:
        has_prefills = len(step.rounds) > len(step.decoding)
        if has_prefills:
            self._note_first_tokens(step)
        for observer in self._observers:
            with self._guard:
                observer.on_step(step)

    def end(self, request: TimedRequest) -> None:
        """Forget a request, and report its times if it delivered any token."""
        request.has_ended = True
        trace = request.trace
        now_ns = time.time_ns()
        for sequence in trace.choices:
            self._prefilling.pop(sequence, None)
        tokens = sum(choice.delivered for choice in trace.choices.values())
        if not tokens:
            return
        first_token_ns = request.first_token_ns or now_ns
        ttft = _seconds_between(trace.context.received_ns, first_token_ns)
        decoding = _seconds_between(first_token_ns, now_ns)
        for observer in self._observers:
            with self._guard:
                observer.on_reply(ttft, decoding, tokens, len(trace.choices), trace.longest_prefill)

    def _note_first_tokens(self, step: Step) -> None:
        for record in step.rounds:
            if not record.committed:
                continue
            request = self._prefilling.pop(record.request, None)
            if request is not None and not request.first_token_ns:
                request.first_token_ns = record.verify.end
                request.on_first_token()


def _seconds_between(start_ns: int, end_ns: int) -> float:
    """Return the time from start to end. It is never negative, even if the clock has been set back."""
    return max(end_ns - start_ns, 0) / _NANOSECONDS_PER_SECOND
