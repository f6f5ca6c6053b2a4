"""Gather each request's round records, and export its trace when both the reply and the records are in.

The two arrive separately, and in either order. The replica's event loop calls `follow` and `end`, the
channel's thread calls `on_rounds`, and the tracer's own thread builds the spans.
"""

import threading
import time

from opentelemetry.sdk.resources import Resource

from foredraft.cluster.config import Tracing
from foredraft.telemetry.export.files import FileExporter
from foredraft.telemetry.export.queue import Exporter, ExportQueue
from foredraft.telemetry.records import Round, Totals
from foredraft.telemetry.tracing.spans import Attributes, Choice, RequestTrace, TokenText, build_spans

_RECORDS_TIMEOUT_NS = 5_000_000_000  # how long an ended request waits for its last records
_TIMEOUT_CHECK_SECONDS = 0.5


class Tracer:
    """The tracer of one Target replica. It counts every round, and exports the sampled requests' spans."""

    def __init__(self, config: Tracing, replica: Attributes) -> None:
        self.totals = Totals()
        self.capture_text = config.capture_text
        self.token_text: TokenText = "<{}>".format  # replaced once the engine has a tokenizer
        self._resource = _resource(replica)
        self._queues = [ExportQueue(exporter) for exporter in _exporters(config, self._resource)]
        self._dropped_earlier = 0  # by exporters that have been replaced
        self._choices: dict[str, Choice] = {}  # those being traced, by the engine's request id

        self._changed = threading.Condition()  # guards the two fields below
        self._ended: list[RequestTrace] = []  # their replies have ended, and their spans are not built yet
        self._closing = False

        self._thread = threading.Thread(target=self._export_ended, name="foredraft-spans", daemon=True)
        self._thread.start()

    @property
    def dropped_spans(self) -> int:
        """How many spans the exporters have lost."""
        return self._dropped_earlier + sum(queue.dropped_spans for queue in self._queues)

    def reconfigure(self, config: Tracing) -> None:
        """Export by another config from now on. It blocks until the former exporters have finished."""
        former = self._queues
        self.capture_text = config.capture_text
        self._queues = [ExportQueue(exporter) for exporter in _exporters(config, self._resource)]
        for queue in former:
            queue.close()
            self._dropped_earlier += queue.dropped_spans

    def follow(self, trace: RequestTrace, engine_request: str) -> Choice:
        """Add a sequence to the trace. Call it before the engine starts on that sequence."""
        choice = Choice()
        trace.choices[engine_request] = choice
        if self._is_exported(trace):
            self._choices[engine_request] = choice
        return choice

    def on_rounds(self, records: list[Round]) -> None:
        """Count the records of one step, and keep those of the requests that are being traced."""
        remote = records[0].remote if records else None  # a step's records all share one exchange
        if remote and remote.outcome == "timeout":
            self.totals.drafter_timeouts += 1

        for record in records:
            self.totals.add(record)
            choice = self._choices.get(record.request)
            if choice is not None:
                choice.rounds.append(record)

        if self._ended:
            with self._changed:
                self._changed.notify()

    def end(self, trace: RequestTrace) -> None:
        """Note that the request's reply has ended. Its trace is exported once its records are in."""
        trace.ended_ns = time.time_ns()
        if self._is_exported(trace):
            with self._changed:
                self._ended.append(trace)
                self._changed.notify()

    def close(self) -> None:
        """Export every ended request, without waiting for more records."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        for queue in self._queues:
            queue.close()

    def _is_exported(self, trace: RequestTrace) -> bool:
        return trace.context.sampled and bool(self._queues)

    def _export_ended(self) -> None:
        while True:
            trace = self._take_ready()
            if trace is None:
                return
            for engine_request in trace.choices:
                self._choices.pop(engine_request, None)
            spans = build_spans(trace, self.token_text if self.capture_text else None)
            for queue in self._queues:
                queue.put(spans)

    def _take_ready(self) -> RequestTrace | None:
        """Wait for an ended request that is ready to export. Return None once closing has left none."""
        with self._changed:
            while True:
                for trace in self._ended:
                    if self._is_ready(trace):
                        self._ended.remove(trace)
                        return trace
                if self._closing:
                    return None
                self._changed.wait(_TIMEOUT_CHECK_SECONDS if self._ended else None)

    def _is_ready(self, trace: RequestTrace) -> bool:
        if self._closing or time.time_ns() - trace.ended_ns > _RECORDS_TIMEOUT_NS:
            return True
        return all(choice.complete for choice in trace.choices.values())


def _resource(replica: Attributes) -> Attributes:
    """Return the attributes that name this replica in its spans.

    OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES add to them, but override none of `replica`.
    """
    resource: Attributes = {"service.name": "foredraft", **replica}
    for key, value in Resource.create().attributes.items():
        is_placeholder = str(value).startswith("unknown_")  # the SDK's `unknown_service`
        if key not in replica and not is_placeholder:
            resource[key] = str(value)
    return resource


def _exporters(config: Tracing, resource: Attributes) -> list[Exporter]:
    exporters: list[Exporter] = []
    if config.directory:
        max_bytes = int(config.max_megabytes * 1e6)
        exporters.append(FileExporter(config.directory, max_bytes, resource))
    if config.otlp_endpoint:
        # Imported here, so that a replica without a collector does not load the SDK's exporter.
        from foredraft.telemetry.export.otlp import OtlpExporter

        exporters.append(OtlpExporter(config.otlp_endpoint, resource))
    return exporters
