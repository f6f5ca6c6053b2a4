"""A request's place in a trace, which the gateway decides and the target uses."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import format_span_id, format_trace_id, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_ids = RandomIdGenerator()


@dataclass(frozen=True, slots=True)
class TraceContext:
    """The trace that a request belongs to, and whether its spans are kept. The ids are hexadecimal."""

    trace_id: str
    parent_id: str  # the caller's span, or empty
    sampled: bool
    received_ns: int  # when the request arrived, since the Unix epoch


def new_span_id() -> str:
    """Return a random span id, as 16 hexadecimal digits."""
    return f"{_ids.generate_span_id():016x}"


def start_trace(headers: Mapping[str, str], sample_ratio: float) -> TraceContext:
    """Continue the trace of a valid `traceparent` header, its sampling decision included, or begin one."""
    caller = TraceContextTextMapPropagator().extract(headers, Context())
    parent = get_current_span(caller).get_span_context()
    if parent.is_valid:
        trace_id = parent.trace_id
        parent_id = format_span_id(parent.span_id)
    else:
        trace_id = _ids.generate_trace_id()
        parent_id = ""

    sampling = ParentBasedTraceIdRatio(sample_ratio).should_sample(caller, trace_id, name="")
    return TraceContext(
        trace_id=format_trace_id(trace_id),
        parent_id=parent_id,
        sampled=sampling.decision.is_sampled(),
        received_ns=time.time_ns(),
    )
