"""The places to which a config sends spans, each behind a queue of its own."""

import threading
from dataclasses import dataclass
from pathlib import Path

from foredraft.cluster.config import Tracing
from foredraft.telemetry import environment
from foredraft.telemetry.export.files import FileExporter
from foredraft.telemetry.export.queue import Exporter, ExportQueue
from foredraft.telemetry.tracing.span import Attributes, Span

_BYTES_PER_MEGABYTE = 1e6


@dataclass(frozen=True)
class _Directory:
    path: Path
    max_bytes: int

    def open(self, resource: Attributes) -> Exporter:
        return FileExporter(self.path, self.max_bytes, resource)


@dataclass(frozen=True)
class _Collector:
    address: environment.Collector

    def open(self, resource: Attributes) -> Exporter:
        # Imported here, so that a replica without a collector does not load the SDK's exporter.
        from foredraft.telemetry.export.otlp import OtlpExporter

        return OtlpExporter(self.address, resource)


_Place = _Directory | _Collector


class Destinations:
    """The export queues of one replica, which follow its config as that changes. Any thread may use them."""

    def __init__(self, config: Tracing, resource: Attributes) -> None:
        """`resource` names the replica. OpenTelemetry's variables add to it, and override none of it."""
        self._resource: Attributes = {**environment.resource_variables(), **resource}
        self._changing = threading.Lock()  # one change at a time; it is held while queues are closed
        self._lock = threading.Lock()  # guards the three fields below
        self._queues: dict[_Place, ExportQueue] = {}
        self._retired: list[ExportQueue] = []  # they may still be exporting, and so dropping
        self._dropped_earlier = 0
        self.follow(config)

    @property
    def has_any(self) -> bool:
        """Whether spans go anywhere."""
        return bool(self._queues)

    @property
    def dropped_spans(self) -> int:
        """How many spans all the queues have lost, past ones included. It never falls."""
        with self._lock:
            queues = [*self._queues.values(), *self._retired]
            return self._dropped_earlier + sum([queue.dropped_spans for queue in queues])

    def put(self, spans: list[Span]) -> None:
        """Queue one trace for every destination."""
        with self._lock:
            for queue in self._queues.values():
                queue.put(spans)

    def follow(self, config: Tracing) -> None:
        """Export where `config` says. A destination that stays keeps its queue, and the others are closed."""
        places: list[_Place] = []
        if config.directory:
            places.append(_Directory(config.directory, int(config.max_megabytes * _BYTES_PER_MEGABYTE)))
        collector = environment.collector_of(config)
        if collector is not None:
            places.append(_Collector(collector))
        self._change_to([] if environment.is_disabled() else places)

    def close(self) -> None:
        """Export what is queued, for a few seconds at most."""
        self._change_to([])

    def _change_to(self, places: list[_Place]) -> None:
        with self._changing:
            # These come first, so that nothing has changed if one of them cannot be made.
            exporters = {place: place.open(self._resource) for place in places if place not in self._queues}
            queues = {place: queue for place, queue in self._queues.items() if place in places}
            queues |= {place: ExportQueue(exporter) for place, exporter in exporters.items()}
            leaving = [queue for place, queue in self._queues.items() if place not in places]
            with self._lock:
                self._queues = queues
                self._retired += leaving
            for queue in leaving:
                queue.close()
            self._forget_finished()

    def _forget_finished(self) -> None:
        with self._lock:
            for queue in [queue for queue in self._retired if queue.has_finished]:
                self._dropped_earlier += queue.dropped_spans
                self._retired.remove(queue)
