"""Gather each request's round records, and export its trace when both the reply and the records are in.

The two arrive separately, and in either order. The replica's event loop calls `follow` and `end`, the
channel's thread calls `on_rounds`, and the tracer's own thread builds the spans.
"""

import logging
import threading
import time
from typing import NamedTuple

from opentelemetry.sdk.resources import Resource

from foredraft.cluster.config import Tracing
from foredraft.telemetry.export.destinations import Destinations
from foredraft.telemetry.guard import Guard
from foredraft.telemetry.records import Round, Totals
from foredraft.telemetry.tracing.spans import Attributes, Choice, RequestTrace, TokenText, build_spans

_RECORDS_TIMEOUT_SECONDS = 5  # how long an ended request waits for its last records
_TIMEOUT_CHECK_SECONDS = 0.5
_CLOSE_SECONDS = 10
# The ended requests that may wait for their spans to be built, and the round records that those may hold.
_MAX_ENDED_REQUESTS = 4096
_MAX_ENDED_RECORDS = 500_000

logger = logging.getLogger(__name__)


class _Ended(NamedTuple):
    """A request whose reply has ended, and whose spans are not built yet."""

    trace: RequestTrace
    at: float
    records: int  # that it had then
    text_period: object  # in which it began


class Tracer:
    """The tracer of one Target replica. It counts every round, and exports the sampled requests' spans.

    The config may change under a request. It is exported only if there is somewhere to export to both as it
    begins and once it has ended, and with its text only if that was captured all along.
    """

    def __init__(self, config: Tracing, replica: Attributes) -> None:
        self.totals = Totals()
        self.capture_text = config.capture_text
        self.token_text: TokenText = "<{}>".format  # replaced once the engine has a tokenizer
        self._destinations = Destinations(config, _resource(replica))
        self._text_period = object()  # replaced whenever `capture_text` changes
        self._followed: dict[RequestTrace, object] = {}  # ongoing, with the text period in which each began
        self._choices: dict[str, Choice] = {}  # those being traced, by the engine's request id
        self._building_guard = Guard(logger, "Could not build the spans of a request")
        self._overflow_guard = Guard(logger, "Dropped a trace, since too many were waiting to be built")

        self._changed = threading.Condition()  # guards the four fields below
        self._ended: list[_Ended] = []
        self._ended_records = 0
        self._unbuilt_spans = 0
        self._closing = False

        self._thread = threading.Thread(target=self._export_ended, name="foredraft-spans", daemon=True)
        self._thread.start()

    @property
    def dropped_spans(self) -> int:
        """How many spans have been lost. A trace that was never built counts one, and one for each round."""
        return self._unbuilt_spans + self._destinations.dropped_spans

    def reconfigure(self, config: Tracing) -> None:
        """Follow another config. It blocks for the few seconds that a replaced exporter gets to finish."""
        if config.capture_text != self.capture_text:
            # A request may begin between these lines, and must not be taken to have text that it lacks.
            self._text_period = object()
            self.capture_text = config.capture_text
            self._text_period = object()
        self._destinations.follow(config)

    def follow(self, trace: RequestTrace, engine_request: str) -> Choice:
        """Add a sequence to the trace. Call it before the engine starts on that sequence."""
        choice = Choice()
        if trace.ended_ns:  # its client left while its prompt was being read
            return choice
        if not trace.choices and self._is_exported(trace):
            self._followed[trace] = self._text_period
        trace.choices[engine_request] = choice
        if trace in self._followed:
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
        if not trace.choices and self._is_exported(trace):  # it never reached the engine
            self._followed[trace] = self._text_period
        if trace not in self._followed:
            return
        ended = _Ended(trace, time.monotonic(), _count_records(trace), self._followed.pop(trace))
        with self._changed:
            if self._has_room_for(ended):
                self._ended.append(ended)
                self._ended_records += ended.records
                self._changed.notify()
                return
        self._forget_choices(trace)
        self._count_unbuilt(trace)
        self._overflow_guard.count_failure()

    def close(self) -> None:
        """Export every ended request, without waiting for more records."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(_CLOSE_SECONDS)
        self._destinations.close()

    def _is_exported(self, trace: RequestTrace) -> bool:
        return trace.context.sampled and self._destinations.has_any

    def _has_room_for(self, ended: _Ended) -> bool:
        if not self._ended:  # a trace of any size
            return True
        records = self._ended_records + ended.records
        return len(self._ended) < _MAX_ENDED_REQUESTS and records <= _MAX_ENDED_RECORDS

    def _forget_choices(self, trace: RequestTrace) -> None:
        for engine_request in trace.choices:
            self._choices.pop(engine_request, None)

    def _count_unbuilt(self, trace: RequestTrace) -> None:
        with self._changed:
            self._unbuilt_spans += 1 + _count_records(trace)

    def _export_ended(self) -> None:
        while True:
            ended = self._take_ready()
            if ended is None:
                return
            self._forget_choices(ended.trace)
            has_text = self.capture_text and ended.text_period is self._text_period
            try:
                self._destinations.put(build_spans(ended.trace, self.token_text if has_text else None))
            except Exception as error:
                self._count_unbuilt(ended.trace)
                self._building_guard.count_failure(error)

    def _take_ready(self) -> _Ended | None:
        """Wait for an ended request that is ready to export. Return None once closing has left none."""
        with self._changed:
            while True:
                for index, ended in enumerate(self._ended):
                    if self._is_ready(ended):
                        self._ended_records -= ended.records
                        return self._ended.pop(index)
                if self._closing:
                    return None
                self._changed.wait(_TIMEOUT_CHECK_SECONDS if self._ended else None)

    def _is_ready(self, ended: _Ended) -> bool:
        if self._closing or time.monotonic() - ended.at > _RECORDS_TIMEOUT_SECONDS:
            return True
        return all(choice.complete for choice in ended.trace.choices.values())


def _count_records(trace: RequestTrace) -> int:
    return sum([len(choice.rounds) for choice in trace.choices.values()])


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
