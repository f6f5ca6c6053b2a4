"""A bounded queue and a thread in front of each exporter, so that a slow one delays nothing else."""

import logging
import threading
from collections.abc import Sequence
from typing import Protocol

from foredraft.telemetry.tracing.spans import Span

logger = logging.getLogger(__name__)


class Exporter(Protocol):
    def export(self, traces: Sequence[list[Span]]) -> None:
        """Raise if the spans did not arrive."""


class ExportQueue:
    def __init__(self, exporter: Exporter, max_spans: int = 200_000) -> None:
        self.dropped_spans = 0
        self._exporter, self._max_spans = exporter, max_spans
        self._traces: list[list[Span]] = []
        self._queued_spans = 0
        self._closing = self._failing = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._drain, name="foredraft-export", daemon=True)
        self._thread.start()

    def put(self, spans: list[Span]) -> None:
        with self._changed:
            if self._traces and self._queued_spans + len(spans) > self._max_spans:
                self.dropped_spans += len(spans)
                return
            self._traces.append(spans)
            self._queued_spans += len(spans)
            self._changed.notify()

    def close(self, timeout: float = 6) -> None:
        """Export what is queued, for up to `timeout` seconds."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(timeout)

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._traces or self._closing)
                traces, count = self._traces, self._queued_spans
                self._traces, self._queued_spans = [], 0
            if not traces:
                return
            try:
                self._exporter.export(traces)
                self._failing = False
            except Exception as error:
                if not self._failing:
                    logger.warning("Dropping spans for %s until it recovers: %s", self._exporter, error)
                with self._changed:
                    self._failing = True
                    self.dropped_spans += count
