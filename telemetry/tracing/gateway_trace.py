"""What a gateway notes of one request, and the spans that it makes of that.

    foredraft.gateway               under the request's span on the target that answered, if one did
        foredraft.queue             admission, and the wait for a target that is up
        foredraft.route
        foredraft.retry             after a lost target; `foredraft.continuation` if the stream had begun
            foredraft.queue
            foredraft.route
        foredraft.refusal

All its times are read from one monotonic clock, and counted from the request's arrival.
"""

import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from foredraft.cluster.config import Slo
from foredraft.telemetry.context import Failover, TraceContext, new_span_id, response_id_in
from foredraft.telemetry.records import Interval
from foredraft.telemetry.tracing.gathered import CANCELLED
from foredraft.telemetry.tracing.span import FIRST_SERVER_ERROR, Attributes, Span, server_span
from foredraft.telemetry.verdicts import SloVerdict

# Of a gateway's span that stands for requests in place of a target's.
REQUESTS_ATTRIBUTE = "foredraft.requests"
_QUEUE_IS_FULL = 429
_MOST_REASON_CHARACTERS = 256


class Routing(NamedTuple):
    """Why the router chose a target."""

    reason: str = ""
    candidates: int = 1
    expected_seconds: float | None = None  # for the whole reply, there
    cached_tokens: int = 0  # of the prompt, that the target is thought to hold
    took_ns: int = 0  # to choose


@dataclass(slots=True)
class _Attempt:
    """One target's turn at the request. Its times are ages of the request."""

    start: int
    resumed_tokens: int = 0
    replica: str = ""  # empty while none has been chosen
    is_taken: bool = False  # the target has been heard from, and so will write a span
    routing: Routing = field(default_factory=Routing)
    routed_at: int = 0
    span_id: str = field(default_factory=new_span_id)  # of the request's span on that target
    error: str | None = None  # with which it was lost


@dataclass(frozen=True, slots=True)
class _Refusal:
    at: int
    status: int
    reason: str


class GatewayTrace:
    """The record of one request in a gateway. The gateway calls each `note_` method as that happens."""

    def __init__(self, context: TraceContext, attributes: Attributes) -> None:
        self.context = context
        self.ttft_ns: int | None = None
        self.status = 0  # of the target's reply
        self._attributes = attributes
        self._arrived_at = time.monotonic_ns()
        self._attempts = [_Attempt(start=0)]
        self._advanced_at = 0  # when the reply last gained a token
        self._lost_ns = 0
        self._response_id = ""
        self._refusal: _Refusal | None = None
        self._error: str | None = None

    def age_ns(self) -> int:
        """Return the time since the request arrived."""
        return time.monotonic_ns() - self._arrived_at

    @property
    def has_lost_a_target(self) -> bool:
        return len(self._attempts) > 1 or self._attempts[0].error is not None

    @property
    def is_answered(self) -> bool:
        """Whether a target's span stands for the request."""
        attempt = self._attempts[-1]
        # A reply that ends with no refusal and no error is whole, even if its target was then lost.
        is_lost = attempt.error is not None and self._error is not None
        return attempt.is_taken and not is_lost and self._refusal is None

    @property
    def _final_status(self) -> int:
        return self.status if self._refusal is None else self._refusal.status

    @property
    def error(self) -> str | None:
        """The type of the error that ended the request, unless that was the client's mistake."""
        return str(self._final_status) if self._final_status >= FIRST_SERVER_ERROR else self._error

    @property
    def has_failed(self) -> bool:
        """Whether it ended in a failure of the server's. A client's leaving is none."""
        return self.error not in (None, CANCELLED)

    def note_retry(self, resumed_tokens: int) -> None:
        """Note that the request is to be sent again, with so many tokens that its client already has."""
        lost = self._attempts[-1]
        lost.error = lost.error or ConnectionError.__name__  # if nothing was raised, its stream stopped short
        if not resumed_tokens:
            self._advanced_at = 0
            self._lost_ns = 0
            self.ttft_ns = None
            self._response_id = ""
        self._attempts.append(_Attempt(self.age_ns(), resumed_tokens))

    def note_route(self, replica: str, routing: Routing) -> TraceContext:
        """Note the choice of a target, and return the context that goes there with the call."""
        attempt = self._attempts[-1]
        attempt.replica = replica
        attempt.routing = routing
        attempt.routed_at = self.age_ns()
        failover = None
        if len(self._attempts) > 1:
            self._lost_ns += attempt.routed_at - self._advanced_at
            self._advanced_at = attempt.routed_at
            failover = Failover(len(self._attempts), self._lost_ns, self.ttft_ns, self._response_id)
        return replace(self.context, span_id=attempt.span_id, failover=failover)

    def note_not_taken(self) -> None:
        """Note that the call never reached the target that was chosen."""
        self._attempts[-1].replica = ""

    def note_taken(self) -> None:
        """Note that the chosen target has taken up the call."""
        self._attempts[-1].is_taken = True

    def note_loss(self, error: Exception) -> None:
        self._attempts[-1].error = type(error).__name__.partition("(")[0]  # Ray appends the cause's type

    def note_tokens(self) -> None:
        """Note that the target has generated a token or more."""
        self._advanced_at = self.age_ns()
        if self.ttft_ns is None:
            self.ttft_ns = self._advanced_at

    def note_body(self, data: bytes) -> None:
        self._response_id = self._response_id or response_id_in(data)

    def note_refusal(self, status: int, message: str) -> None:
        reason, _, _ = message.partition(": ")  # what follows may quote the request
        self._refusal = _Refusal(self.age_ns(), status, reason[:_MOST_REASON_CHARACTERS])

    def note_error(self, error: BaseException) -> None:
        """Note what has broken off the reply: a fault of the gateway's, or else its client's leaving."""
        self._error = type(error).__name__ if isinstance(error, Exception) else CANCELLED

    def spans(self, slo: Slo) -> list[Span]:
        """Return the spans of a request that has just ended, with the gateway's own first."""
        age = self.age_ns()
        gateway = self._answered_span(age) if self.is_answered else self._unanswered_span(age, slo)
        spans = [gateway]
        ends = [attempt.start for attempt in self._attempts[1:]] + [age]
        for index, (attempt, end) in enumerate(zip(self._attempts, ends, strict=True)):
            parent = gateway
            if index:
                parent = self._retry_span(gateway, index, end)
                spans.append(parent)
            spans += self._routing_spans(parent, attempt, end)
        if self._refusal is not None:
            attributes: Attributes = {
                "http.response.status_code": self._refusal.status,
                "foredraft.reason": self._refusal.reason,
            }
            spans.append(gateway.child("foredraft.refusal", self._between(self._refusal.at, age), attributes))
        return spans

    def _answered_span(self, age: int) -> Span:
        """The target's span is the server's, and says the rest: the model, the tags, and any error."""
        attributes: Attributes = {} if self.ttft_ns is None else {"foredraft.ttft_ns": self.ttft_ns}
        return Span(
            name="foredraft.gateway",
            trace_id=self.context.trace_id,
            span_id=new_span_id(),
            parent_id=self._attempts[-1].span_id,
            time=self._between(0, age),
            attributes=attributes,
            trace_state=self.context.trace_state,
        )

    def _unanswered_span(self, age: int, slo: Slo) -> Span:
        status = self._final_status
        optional: Attributes = {
            "gen_ai.request.model": self.context.model,
            "gen_ai.response.id": self._response_id,
            "http.response.status_code": status,
            "foredraft.slo": self._verdict(status, age, slo),
            "foredraft.attempt": len(self._attempts) if self.has_lost_a_target else 0,
        }
        attributes = self._attributes | {key: value for key, value in optional.items() if value}
        attributes[REQUESTS_ATTRIBUTE] = 1
        span = server_span("foredraft.gateway", self.context, self.context.received_ns + age, attributes)
        span.fail(self.error)
        return span

    def _verdict(self, status: int, age: int, slo: Slo) -> str:
        """Return nothing for a request that says nothing of the SLO."""
        if status == _QUEUE_IS_FULL or self.has_failed:
            return SloVerdict.FAILED.value
        if self.error == CANCELLED and self.ttft_ns is None and not slo.meets_ttft(age / 1e9):
            return SloVerdict.MISSED_TTFT.value
        return ""

    def _retry_span(self, gateway: Span, index: int, end: int) -> Span:
        attempt = self._attempts[index]
        lost = self._attempts[index - 1]
        attributes: Attributes = {
            "foredraft.attempt": index + 1,
            "foredraft.lost_replica": lost.replica,
            "foredraft.lost_with": lost.error or "",
        }
        if attempt.resumed_tokens:
            attributes["foredraft.resumed_tokens"] = attempt.resumed_tokens
        name = "foredraft.continuation" if attempt.resumed_tokens else "foredraft.retry"
        span = gateway.child(name, self._between(attempt.start, end), attributes)
        span.fail(attempt.error)
        return span

    def _routing_spans(self, parent: Span, attempt: _Attempt, end: int) -> list[Span]:
        if not attempt.replica:
            return [parent.child("foredraft.queue", self._between(attempt.start, end), {})]
        routing = attempt.routing
        attributes: Attributes = {
            "foredraft.replica": attempt.replica,
            "foredraft.reason": routing.reason,
            "foredraft.candidates": routing.candidates,
        }
        if routing.expected_seconds is not None:
            attributes["foredraft.expected_seconds"] = round(routing.expected_seconds, 3)
        if routing.cached_tokens:
            attributes["foredraft.cached_tokens"] = routing.cached_tokens
        routing_start = max(attempt.routed_at - routing.took_ns, attempt.start)
        return [
            parent.child("foredraft.queue", self._between(attempt.start, routing_start), {}),
            parent.child("foredraft.route", self._between(routing_start, attempt.routed_at), attributes),
        ]

    def _between(self, start_age: int, end_age: int) -> Interval:
        return Interval(self.context.received_ns + start_age, self.context.received_ns + end_age)
