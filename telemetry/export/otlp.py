"""Send spans to a collector over OTLP, by HTTP or by gRPC, through the OpenTelemetry SDK's exporters."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from foredraft.telemetry.environment import Collector, collector_at, has_timeout
from foredraft.telemetry.tracing.span import Attributes, Span, by_resource

_SCOPE = InstrumentationScope("foredraft")
_TIMEOUT_SECONDS = 5  # unless a variable sets it
_BYTES_PER_EXPORT = 2 << 20  # by a rough count; a gRPC server takes 4 MiB in a message by default
_BYTES_PER_SPAN = 100
_BYTES_PER_ATTRIBUTE = 50  # apart from any text in its value
_BYTES_PER_CHARACTER = 4


class OtlpExporter:
    """An exporter that sends spans to a collector. A plain address is one for HTTP."""

    def __init__(self, endpoint: str | Collector, resource: Attributes) -> None:
        self._collector = collector_at(endpoint, "http/protobuf") if isinstance(endpoint, str) else endpoint
        self._exporter: SpanExporter | None = None
        self._resource = resource

    def __str__(self) -> str:
        """The collector's host and port. This is logged, so it leaves out any user name and password."""
        url = self._collector.url
        _, _, host_and_port = urlsplit(url if "//" in url else f"//{url}").netloc.rpartition("@")
        return host_and_port

    def export(self, traces: Sequence[list[Span]]) -> None:
        """Send the spans, or raise."""
        if self._exporter is None:  # made here, so that a bad variable costs spans, and never a replica
            self._exporter = _sdk_exporter(self._collector)
        for batch in _batches(chain.from_iterable(traces)):
            sdk_spans: list[ReadableSpan] = []
            for attributes, spans in by_resource(batch, self._resource):
                resource = Resource(attributes)
                sdk_spans += [_sdk_span(span, resource) for span in spans]
            if self._exporter.export(sdk_spans) is not SpanExportResult.SUCCESS:
                raise OSError("the collector is unreachable or refused the spans")

    def close(self) -> None:
        """Close the connection to the collector."""
        if self._exporter is not None:
            self._exporter.shutdown()


def _sdk_exporter(collector: Collector) -> SpanExporter:
    timeout = None if has_timeout() else _TIMEOUT_SECONDS
    if collector.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(collector.url, timeout=timeout)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(collector.url, timeout=timeout)


def _batches(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Yield the spans in batches that a collector's default limit on a message lets through."""
    batch: list[Span] = []
    batch_bytes = 0
    for span in spans:
        span_bytes = _rough_bytes(span)
        if batch and batch_bytes + span_bytes > _BYTES_PER_EXPORT:
            yield batch
            batch = []
            batch_bytes = 0
        batch.append(span)
        batch_bytes += span_bytes
    if batch:
        yield batch


def _rough_bytes(span: Span) -> int:
    """Return about the most that a span takes in a message."""
    texts = [value for value in span.attributes.values() if isinstance(value, str | list)]
    text_bytes = _BYTES_PER_CHARACTER * len(str(texts)) + len(span.trace_state)
    return _BYTES_PER_SPAN + _BYTES_PER_ATTRIBUTE * len(span.attributes) + text_bytes


def _sdk_span(span: Span, resource: Resource) -> ReadableSpan:
    return ReadableSpan(
        name=span.name,
        context=_span_context(span, span.span_id),
        parent=_span_context(span, span.parent_id) if span.parent_id else None,
        resource=resource,
        attributes=span.attributes,
        kind=SpanKind.SERVER if span.is_server else SpanKind.INTERNAL,
        status=Status(StatusCode.ERROR, span.error) if span.error else Status(),
        start_time=span.time.start,
        end_time=span.time.end,
        instrumentation_scope=_SCOPE,
    )


def _span_context(span: Span, span_id: str) -> SpanContext:
    return SpanContext(
        trace_id=int(span.trace_id, 16),
        span_id=int(span_id, 16),
        is_remote=False,
        trace_flags=TraceFlags(TraceFlags.SAMPLED),
        trace_state=_trace_state(span.trace_state),
    )


@lru_cache(maxsize=16)
def _trace_state(header: str) -> TraceState:
    return TraceState.from_header([header])
