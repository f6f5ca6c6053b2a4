"""A request's place in a trace, which the gateway decides and the target uses."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_ids = RandomIdGenerator()


def new_span_id() -> str:
    return f"{_ids.generate_span_id():016x}"


@dataclass(frozen=True, slots=True)
class TraceContext:
    trace_id: str
    parent_id: str  # the caller's span, or empty
    sampled: bool
    received_ns: int


def start_trace(headers: Mapping[str, str], sample_ratio: float) -> TraceContext:
    """Continue a valid `traceparent`, its sampling decision included, or begin a new trace."""
    context = TraceContextTextMapPropagator().extract(headers, Context())
    parent = get_current_span(context).get_span_context()
    trace_id = parent.trace_id if parent.is_valid else _ids.generate_trace_id()
    sampled = ParentBasedTraceIdRatio(sample_ratio).should_sample(context, trace_id, "").decision.is_sampled()
    return TraceContext(
        f"{trace_id:032x}", f"{parent.span_id:016x}" if parent.is_valid else "", sampled, time.time_ns()
    )
