"""Send spans to a collector over OTLP/HTTP, through the OpenTelemetry SDK and its environment variables."""

from collections.abc import Sequence
from itertools import chain
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from foredraft.telemetry.tracing.spans import Attributes, Span, by_resource

_SCOPE = InstrumentationScope("foredraft")
_SPANS_PER_REQUEST = 4096  # well under a collector's default message limit


def _context(trace_id: str, span_id: str) -> SpanContext:
    return SpanContext(int(trace_id, 16), int(span_id, 16), False, TraceFlags(TraceFlags.SAMPLED))


class OtlpExporter:
    def __init__(self, endpoint: str, resource: Attributes) -> None:
        self._url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._exporter = OTLPSpanExporter(self._url, timeout=5)
        self._resource = resource

    def __str__(self) -> str:
        return urlsplit(self._url).netloc.rpartition("@")[2]

    def export(self, traces: Sequence[list[Span]]) -> None:
        spans = []
        for attributes, group in by_resource(chain.from_iterable(traces), self._resource):
            resource = Resource(attributes)
            spans += [self._readable(span, resource) for span in group]
        for start in range(0, len(spans), _SPANS_PER_REQUEST):
            if (
                self._exporter.export(spans[start : start + _SPANS_PER_REQUEST])
                is not SpanExportResult.SUCCESS
            ):
                raise OSError("the collector is unreachable or refused the spans")

    def _readable(self, span: Span, resource: Resource) -> ReadableSpan:
        return ReadableSpan(
            name=span.name,
            context=_context(span.trace_id, span.span_id),
            parent=_context(span.trace_id, span.parent_id) if span.parent_id else None,
            resource=resource,
            attributes=span.attributes,
            kind=SpanKind.SERVER if span.is_server else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR, span.error) if span.error else Status(),
            start_time=span.time.start,
            end_time=span.time.end,
            instrumentation_scope=_SCOPE,
        )
