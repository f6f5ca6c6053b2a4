"""Gather each request's round records, and export its trace when both the reply and the records are in.

The two arrive separately, and in either order. The replica's event loop calls `follow` and `end`, the
channel's thread calls `on_rounds`, and the tracer's own thread builds the spans. Only then, when it is known
how the request went, does the budget decide how many of its rounds get spans.
"""

import logging
import threading
import time
from typing import NamedTuple

from foredraft.cluster.config import Slo, Tracing
from foredraft.telemetry.export.destinations import Destinations
from foredraft.telemetry.guard import Guard
from foredraft.telemetry.records import Round, Totals
from foredraft.telemetry.tracing.budget import TOTALS_ONLY, Priority, SpanBudget
from foredraft.telemetry.tracing.gathered import Choice, RequestTrace
from foredraft.telemetry.tracing.outcome import RequestOutcome, UsualAcceptance, sum_up
from foredraft.telemetry.tracing.span import Attributes, Span
from foredraft.telemetry.tracing.spans import TokenText, build_spans
from foredraft.telemetry.verdicts import SloVerdict

_RECORDS_TIMEOUT_SECONDS = 5  # how long an ended request waits for its last records
_PAUSE_SECONDS = 0.1  # between two looks at the ended requests, since waking costs more than a small trace
_CLOSE_SECONDS = 10
# The ended requests that may wait for their spans to be built, and the round records that those may hold.
_MAX_ENDED_REQUESTS = 4096
_MAX_ENDED_RECORDS = 500_000
_FEWEST_SPANS_OF_A_ROUND = 2  # itself and its verify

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
        self.slo: Slo | None = None  # by which requests are judged
        self._most_spans = config.max_spans_per_trace
        self._budget = SpanBudget(config.max_spans_per_second)
        self._usual = UsualAcceptance()
        self._destinations = Destinations(config, replica)
        self._text_period = object()  # replaced whenever `capture_text` changes
        self._followed: dict[RequestTrace, object] = {}  # ongoing, with the text period in which each began
        self._choices: dict[str, Choice] = {}  # those being traced, by the engine's request id
        self._adding = threading.Lock()  # held while records are added, so that a forgotten choice gets none
        self._building_guard = Guard(logger, "Could not build the spans of a request")
        self._overflow_guard = Guard(logger, "Dropped a trace, since too many were waiting to be built")

        self._changed = threading.Condition()  # guards the four fields below
        self._ended: list[_Ended] = []
        self._ended_records = 0
        self._unbuilt_spans = 0
        self._closing = threading.Event()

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
        self._most_spans = config.max_spans_per_trace
        self._budget.per_second = config.max_spans_per_second
        self._destinations.follow(config)

    def follow(self, trace: RequestTrace, engine_request: str) -> Choice:
        """Add a sequence to the trace. Call it before the engine starts on that sequence."""
        # The sequences share the trace's spans, so this one gets at most an equal part with those before it.
        choice = Choice(room=self._most_spans // _FEWEST_SPANS_OF_A_ROUND // (len(trace.choices) + 1))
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

        with self._adding:
            for record in records:
                self.totals.add(record)
                choice = self._choices.get(record.request)
                if choice is not None:
                    choice.add(record)

    def end(self, trace: RequestTrace) -> None:
        """Note that the request's reply has ended. Its trace is exported once its records are in."""
        trace.ended_ns = time.time_ns()
        if not trace.choices and self._is_exported(trace):  # it never reached the engine
            self._followed[trace] = self._text_period
        if trace not in self._followed:
            return
        held_records = sum([len(choice.rounds) for choice in trace.choices.values()])
        ended = _Ended(trace, time.monotonic(), held_records, self._followed.pop(trace))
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
            self._closing.set()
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
        with self._adding:
            for engine_request in trace.choices:
                self._choices.pop(engine_request, None)

    def _count_unbuilt(self, trace: RequestTrace) -> None:
        with self._changed:
            self._unbuilt_spans += 1 + sum([choice.records for choice in trace.choices.values()])

    def _export_ended(self) -> None:
        while self._wait_for_ended():
            for ended in self._take_ready():
                self._export(ended)
            self._closing.wait(_PAUSE_SECONDS)

    def _export(self, ended: _Ended) -> None:
        self._forget_choices(ended.trace)
        has_text = self.capture_text and ended.text_period is self._text_period
        try:
            self._destinations.put(self._build(ended.trace, self.token_text if has_text else None))
        except Exception as error:
            self._count_unbuilt(ended.trace)
            self._building_guard.count_failure(error)

    def _build(self, trace: RequestTrace, token_text: TokenText | None) -> list[Span]:
        """Return a request's spans, in as much detail as the budget gives it."""
        outcome = sum_up(trace, self.slo, self._usual.length)
        self._usual.add(outcome.sums)
        detail = self._budget.detail_for(_priority_of(trace, outcome), self._most_spans)
        spans = build_spans(trace, token_text, detail, outcome)
        if detail is not TOTALS_ONLY:
            self._budget.spend(len(spans) - 1)  # the request's own span is never in question
        return spans

    def _wait_for_ended(self) -> bool:
        """Wait until some request has ended. Return False once closing has left none."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._closing.is_set())
            return bool(self._ended)

    def _take_ready(self) -> list[_Ended]:
        """Take the ended requests that are ready to export, in the order in which they ended."""
        ready: list[_Ended] = []
        waiting: list[_Ended] = []
        with self._changed:
            for ended in self._ended:
                (ready if self._is_ready(ended) else waiting).append(ended)
            self._ended = waiting
            self._ended_records = sum([ended.records for ended in waiting])
        return ready

    def _is_ready(self, ended: _Ended) -> bool:
        if self._closing.is_set() or time.monotonic() - ended.at > _RECORDS_TIMEOUT_SECONDS:
            return True
        return all(choice.complete for choice in ended.trace.choices.values())


def _priority_of(trace: RequestTrace, outcome: RequestOutcome) -> Priority:
    if trace.has_failed:
        return Priority.FAILURE
    has_missed = outcome.verdict not in (None, SloVerdict.MET)
    if has_missed or outcome.has_low_acceptance or trace.context.failover is not None:
        return Priority.NOTABLE
    return Priority.ASKED_FOR if trace.context.parent_id else Priority.ORDINARY
