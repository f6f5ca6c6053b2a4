"""Gather each request's round records, and export its trace when both the reply and the records are in."""

import threading
import time
from collections.abc import Callable

from opentelemetry.sdk.resources import Resource

from foredraft.cluster.config import Tracing
from foredraft.telemetry.export.files import FileExporter
from foredraft.telemetry.export.queue import ExportQueue
from foredraft.telemetry.records import Round, Totals
from foredraft.telemetry.tracing.spans import Attributes, Choice, RequestTrace, build_spans

_PATIENCE_NS = 5_000_000_000  # how long a finished request waits for its last records


class Tracer:
    def __init__(self, config: Tracing, replica: Attributes) -> None:
        self.totals = Totals()
        self.capture_text = config.capture_text
        self.token_text: Callable[[int], str] = "<{}>".format
        resource: Attributes = {"service.name": "foredraft", **replica}
        detected = Resource.create().attributes  # OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES
        resource |= {
            key: text for key, value in detected.items() if not (text := str(value)).startswith("unknown_")
        }
        resource |= replica
        self._queues: list[ExportQueue] = []
        if config.directory:
            self._queues.append(
                ExportQueue(FileExporter(config.directory, int(config.max_megabytes * 1e6), resource))
            )
        if config.otlp_endpoint:
            from foredraft.telemetry.export.otlp import OtlpExporter

            self._queues.append(ExportQueue(OtlpExporter(config.otlp_endpoint, resource)))

        self._choices: dict[str, Choice] = {}
        self._ended: list[RequestTrace] = []
        self._closing = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._build, name="foredraft-spans", daemon=True)
        self._thread.start()

    @property
    def dropped_spans(self) -> int:
        return sum(queue.dropped_spans for queue in self._queues)

    def follow(self, trace: RequestTrace, engine_request: str) -> Choice:
        """Add a sequence to the trace, before the engine starts on it."""
        trace.choices[engine_request] = choice = Choice()
        if self._wanted(trace):
            self._choices[engine_request] = choice
        return choice

    def on_rounds(self, records: list[Round]) -> None:
        self.totals.drafter_timeouts += bool(
            records and records[0].remote and records[0].remote.outcome == "timeout"
        )
        for record in records:
            self.totals.add(record)
            if choice := self._choices.get(record.request):
                choice.rounds.append(record)
        if self._ended:
            with self._changed:
                self._changed.notify()

    def end(self, trace: RequestTrace) -> None:
        trace.ended_ns = time.time_ns()
        if self._wanted(trace):
            with self._changed:
                self._ended.append(trace)
                self._changed.notify()

    def close(self) -> None:
        """Export every ended request."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        for queue in self._queues:
            queue.close()

    def _wanted(self, trace: RequestTrace) -> bool:
        return trace.context.sampled and bool(self._queues)

    def _due(self, trace: RequestTrace) -> bool:
        overdue = self._closing or time.time_ns() - trace.ended_ns > _PATIENCE_NS
        return overdue or all(choice.complete for choice in trace.choices.values())

    def _build(self) -> None:
        while True:
            with self._changed:
                trace = next(filter(self._due, self._ended), None)
                if trace is None:
                    if self._closing:
                        return
                    self._changed.wait(0.5 if self._ended else None)
                    continue
                self._ended.remove(trace)
            for engine_request in trace.choices:
                self._choices.pop(engine_request, None)
            spans = build_spans(trace, self.token_text if self.capture_text else None)
            for queue in self._queues:
                queue.put(spans)
