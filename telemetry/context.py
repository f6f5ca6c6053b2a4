"""A request's place in a trace, which the gateway decides and the target uses."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio, Sampler
from opentelemetry.trace import TraceState, format_span_id, format_trace_id, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from foredraft.telemetry.tags import read_tags

_MOST_STATE_CHARACTERS = 512  # what the standard asks to be carried on; every span repeats it
_LONG_STATE_ENTRY = 128  # the standard has entries of over this length dropped first
_RESPONSE_ID = re.compile(rb'"id": ?"([^"\\]{1,512})"')
_RESPONSE_ID_WITHIN_BYTES = 1024

_ids = RandomIdGenerator()


@dataclass(frozen=True, slots=True)
class Failover:
    """What a target is told of the attempts that a request has lost before this one."""

    attempt: int  # 2 after one loss
    lost_ns: int  # the time in which the reply did not advance
    ttft_ns: int | None = None  # if the client already has its first token
    response_id: str = ""  # if the client already has one


@dataclass(frozen=True, slots=True)
class TraceContext:
    """The trace that a request belongs to, and whether its spans are kept. The ids are hexadecimal."""

    trace_id: str
    parent_id: str  # the caller's span, or empty
    sampled: bool
    received_ns: int  # when the request arrived, since the Unix epoch and by the clock of this machine
    trace_state: str = ""  # the caller's `tracestate`
    tags: Mapping[str, str] = field(default_factory=dict)
    dropped_tags: int = 0
    model: str = ""  # as the request named it
    span_id: str = ""  # for the request's span, if the gateway has chosen it
    failover: Failover | None = None


def new_span_id() -> str:
    """Return a random span id, as 16 hexadecimal digits."""
    return f"{_ids.generate_span_id():016x}"


def start_trace(headers: Mapping[str, str], sample_ratio: float | Sampler) -> TraceContext:
    """Continue the trace of a valid `traceparent` header, or begin one.

    With a ratio, a `traceparent` brings its own sampling decision. A sampler may overrule that.
    """
    caller = TraceContextTextMapPropagator().extract(headers, Context())
    parent = get_current_span(caller).get_span_context()
    if parent.is_valid:
        trace_id = parent.trace_id
        parent_id = format_span_id(parent.span_id)
    else:
        trace_id = _ids.generate_trace_id()
        parent_id = ""

    sampler = sample_ratio if isinstance(sample_ratio, Sampler) else ParentBasedTraceIdRatio(sample_ratio)
    is_sampled = sampler.should_sample(caller, trace_id, name="").decision.is_sampled()
    tags, dropped_tags = read_tags(headers if is_sampled else {})
    return TraceContext(
        trace_id=format_trace_id(trace_id),
        parent_id=parent_id,
        sampled=is_sampled,
        received_ns=time.time_ns(),
        trace_state=_bounded(parent.trace_state),
        tags=tags,
        dropped_tags=dropped_tags,
    )


def response_id_in(start_of_reply: bytes) -> str:
    """Return the id with which a reply or its stream begins in every dialect, or nothing if it has none."""
    match = _RESPONSE_ID.search(start_of_reply, 0, _RESPONSE_ID_WITHIN_BYTES)
    return match[1].decode(errors="replace") if match else ""


def _bounded(state: TraceState) -> str:
    """Return a `tracestate` as its header. One that is too long loses its long entries, and then its last."""
    entries = [f"{key}={value}" for key, value in state.items()]
    while len(",".join(entries)) > _MOST_STATE_CHARACTERS:
        long_entries = [entry for entry in entries if len(entry) > _LONG_STATE_ENTRY]
        entries.remove((long_entries or entries)[-1])
    return ",".join(entries)
