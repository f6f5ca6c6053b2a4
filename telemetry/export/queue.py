"""A bounded queue and a thread in front of each exporter, so that a slow one delays nothing else."""

import logging
import threading
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from foredraft.telemetry.tracing.span import Span

_PAUSE_SECONDS = 0.25  # after an export, so that traces which come quickly share the cost of the next

logger = logging.getLogger(__name__)


class Exporter(Protocol):
    """A destination for spans. Its `str` names it in the log."""

    def export(self, traces: Sequence[list[Span]]) -> None:
        """Deliver the traces, and raise if they did not arrive."""


@runtime_checkable
class _Closable(Protocol):
    """An exporter that holds something open."""

    def close(self) -> None: ...


class ExportQueue:
    """The traces that wait for one exporter, and the thread that hands them over.

    Spans that do not fit, or that the exporter fails to deliver, are dropped and counted in `dropped_spans`.
    An exporter that has a `close` method is closed with its queue.
    """

    def __init__(self, exporter: Exporter, max_spans: int = 200_000) -> None:
        self._exporter = exporter
        self._max_spans = max_spans
        self._failing = False  # the last export failed, and the log has been told

        self._changed = threading.Condition()  # guards the four fields below
        self._traces: list[list[Span]] = []
        self._queued_spans = 0
        self._closing = threading.Event()
        self.dropped_spans = 0

        self._thread = threading.Thread(target=self._drain, name="foredraft-export", daemon=True)
        self._thread.start()

    @property
    def has_finished(self) -> bool:
        """Whether the queue is closed, and its last export has returned."""
        return not self._thread.is_alive()

    def put(self, spans: list[Span]) -> None:
        """Queue one trace, or drop it whole if it does not fit. An empty queue takes a trace of any size."""
        with self._changed:
            is_full = bool(self._traces) and self._queued_spans + len(spans) > self._max_spans
            if is_full or self._closing.is_set():
                self.dropped_spans += len(spans)
                return
            self._traces.append(spans)
            self._queued_spans += len(spans)
            self._changed.notify()

    def close(self, timeout: float = 6) -> None:
        """Export what is queued, for up to `timeout` seconds, and drop what is still queued then."""
        with self._changed:
            self._closing.set()
            self._changed.notify()
        self._thread.join(timeout)
        with self._changed:
            self.dropped_spans += self._queued_spans
            self._traces = []
            self._queued_spans = 0

    def _drain(self) -> None:
        while True:
            traces = self._take_all()
            if not traces:
                break
            self._export(traces)
            self._closing.wait(_PAUSE_SECONDS)
        if isinstance(self._exporter, _Closable):
            self._exporter.close()

    def _take_all(self) -> list[list[Span]]:
        """Wait for traces and empty the queue. The result is empty only once the queue is closing."""
        with self._changed:
            self._changed.wait_for(lambda: self._traces or self._closing.is_set())
            traces = self._traces
            self._traces = []
            self._queued_spans = 0
        return traces

    def _export(self, traces: list[list[Span]]) -> None:
        try:
            self._exporter.export(traces)
        except Exception as error:
            if not self._failing:
                logger.warning("Dropping spans for %s until it recovers: %s", self._exporter, error)
            self._failing = True
            with self._changed:
                self.dropped_spans += sum(len(spans) for spans in traces)
        else:
            self._failing = False
