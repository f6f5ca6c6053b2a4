"""Encode spans in OTLP's JSON form, which is what a trace file holds.

The OpenTelemetry SDK has no such encoder, and protobuf's JSON printer writes ids in base64 where OTLP wants
hexadecimal. As OTLP requires, 64-bit integers are written as strings.
"""

import msgspec

from foredraft.telemetry.tracing.span import Attributes, Span, Value, by_resource

# Values of OTLP's enums.
_SPAN_KIND_INTERNAL = 1
_SPAN_KIND_SERVER = 2
_STATUS_CODE_ERROR = 2


def encode_trace(trace: list[Span], own_resource: Attributes) -> bytes:
    """Return one `ExportTraceServiceRequest` that holds the trace, without a line break."""
    groups = [_resource_spans(resource, spans) for resource, spans in by_resource(trace, own_resource)]
    return msgspec.json.encode({"resourceSpans": groups})


def _resource_spans(resource: Attributes, spans: list[Span]) -> dict[str, object]:
    scope_spans = {"scope": {"name": "foredraft"}, "spans": [_span(span) for span in spans]}
    return {"resource": {"attributes": _attributes(resource)}, "scopeSpans": [scope_spans]}


def _span(span: Span) -> dict[str, object]:
    fields: dict[str, object] = {"traceId": span.trace_id, "spanId": span.span_id}
    if span.trace_state:
        fields["traceState"] = span.trace_state
    if span.parent_id:
        fields["parentSpanId"] = span.parent_id
    fields["name"] = span.name
    fields["kind"] = _SPAN_KIND_SERVER if span.is_server else _SPAN_KIND_INTERNAL
    fields["startTimeUnixNano"] = str(span.time.start)
    fields["endTimeUnixNano"] = str(span.time.end)
    fields["attributes"] = _attributes(span.attributes)
    if span.error:
        fields["status"] = {"code": _STATUS_CODE_ERROR, "message": span.error}
    return fields


def _attributes(attributes: Attributes) -> list[dict[str, object]]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def _value(value: Value) -> dict[str, object]:
    match value:
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": float(value)}  # which may have been NumPy's
        case str():
            return {"stringValue": value}
        case _:
            return {"arrayValue": {"values": [_value(item) for item in value]}}
