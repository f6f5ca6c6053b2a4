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
_TRACES_PATH = "/v1/traces"
_TIMEOUT_SECONDS = 5
_SPANS_PER_POST = 4096  # well under a collector's default message limit


class OtlpExporter:
    """An exporter that posts spans to a collector. `endpoint` may end in `/v1/traces` or leave it out."""

    def __init__(self, endpoint: str, resource: Attributes) -> None:
        self._url = endpoint.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
        self._exporter = OTLPSpanExporter(self._url, timeout=_TIMEOUT_SECONDS)
        self._resource = resource

    def __str__(self) -> str:
        """The collector's host and port. This is logged, so it leaves out any user name and password."""
        _, _, host_and_port = urlsplit(self._url).netloc.rpartition("@")
        return host_and_port

    def export(self, traces: Sequence[list[Span]]) -> None:
        """Post the spans, or raise `OSError`."""
        sdk_spans: list[ReadableSpan] = []
        for attributes, spans in by_resource(chain.from_iterable(traces), self._resource):
            resource = Resource(attributes)
            sdk_spans += [_sdk_span(span, resource) for span in spans]

        for start in range(0, len(sdk_spans), _SPANS_PER_POST):
            result = self._exporter.export(sdk_spans[start : start + _SPANS_PER_POST])
            if result is not SpanExportResult.SUCCESS:
                raise OSError("the collector is unreachable or refused the spans")

    def close(self) -> None:
        """Close the connection to the collector."""
        self._exporter.shutdown()


def _sdk_span(span: Span, resource: Resource) -> ReadableSpan:
    return ReadableSpan(
        name=span.name,
        context=_span_context(span.trace_id, span.span_id),
        parent=_span_context(span.trace_id, span.parent_id) if span.parent_id else None,
        resource=resource,
        attributes=span.attributes,
        kind=SpanKind.SERVER if span.is_server else SpanKind.INTERNAL,
        status=Status(StatusCode.ERROR, span.error) if span.error else Status(),
        start_time=span.time.start,
        end_time=span.time.end,
        instrumentation_scope=_SCOPE,
    )


def _span_context(trace_id: str, span_id: str) -> SpanContext:
    return SpanContext(
        trace_id=int(trace_id, 16),
        span_id=int(span_id, 16),
        is_remote=False,
        trace_flags=TraceFlags(TraceFlags.SAMPLED),
    )
