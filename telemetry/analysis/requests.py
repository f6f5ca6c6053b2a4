"""One record for each request, from any number of spans in any order.

A request's span has its totals, whatever became of its rounds. One from an earlier release has none, so there
they are added up from the spans of its rounds.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from foredraft.telemetry.analysis.stored import Batch, StoredSpan, StoredValue
from foredraft.telemetry.positions import MAX_POSITIONS, count_by_position
from foredraft.telemetry.tags import TAG_PREFIX
from foredraft.telemetry.tracing.gateway_trace import REQUESTS_ATTRIBUTE
from foredraft.telemetry.tracing.gathered import VERSION_ATTRIBUTE

_ROUNDS_TOTAL = "foredraft.total.rounds"  # every request span that has totals has this one


class RequestRecord(msgspec.Struct, omit_defaults=True, gc=False):
    """One request on one target, or some requests that no target answered. docs/spans.md has the terms."""

    trace_id: str = ""
    span_id: str = ""
    replica: str = ""
    start_ns: int = 0
    duration_ns: int = 0
    unanswered: int = 0  # of a gateway's record: how many requests it stands for
    response_id: str = ""
    model: str = ""  # that served it, or else the one that it asked for
    method: str = ""
    drafter_version: int | None = None  # if the application learns
    tags: dict[str, str] = {}
    dropped_tags: int = 0
    status: int = 0
    error: str = ""
    verdict: str = ""
    attempt: int = 1
    prompt_tokens: int = 0
    tokens: int = 0
    sequences: int = 1
    ttft_ns: int | None = None

    rounds: int = 0
    late_rounds: int = 0
    late_accepted: int = 0
    proposed: int = 0
    accepted: int = 0
    proposed_by_position: list[int] = []
    accepted_by_position: list[int] = []
    usual_accepted_length: float = 0  # 0 if it is not known
    batch_size: int = 0

    queue_ns: int = 0  # all the time before its prefill
    gateway_ns: int = 0  # of that, before this target had it
    failover_ns: int = 0
    prefill_ns: int = 0  # summed over its sequences, as all that follow are
    longest_prefill_ns: int = 0  # of one sequence
    round_ns: int = 0  # includes the three below
    draft_ns: int = 0
    transfer_ns: int = 0
    verify_ns: int = 0
    drafter_wait_ns: int = 0

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns

    @property
    def decoding_ns(self) -> int:
        """The time after its prefill."""
        return max(self.duration_ns - self.queue_ns - self.longest_prefill_ns, 0) if self.rounds else 0

    @property
    def decoded_tokens(self) -> float:
        """The tokens that a mean sequence gained in that time."""
        return max(min(self.rounds + self.accepted, self.tokens - self.sequences), 0) / self.sequences

    @property
    def mean_accepted_length(self) -> float:
        return 1 + self.accepted / max(self.rounds, 1)

    @property
    def timely_rounds(self) -> int:
        """The rounds that had their drafter."""
        return max(self.rounds - self.late_rounds, 0)

    @property
    def timely_accepted_length(self) -> float:
        """The mean accepted length of those rounds."""
        return 1 + max(self.accepted - self.late_accepted, 0) / max(self.timely_rounds, 1)


class _Steps(msgspec.Struct, gc=False):
    """What the prefill and round spans of a request add up to."""

    outcomes: Counter[tuple[int, int]] = msgspec.field(default_factory=Counter)  # by (proposed, accepted)
    round_ns: int = 0
    batch_sizes: int = 0
    looked_up: dict[str, int] = {}  # the accepted drafts of each lookup, by the id of its round's span
    prefill_start_ns: int | None = None  # of its earliest sequence
    prefill_ns: int = 0
    longest_prefill_ns: int = 0


class _Parts(msgspec.Struct, gc=False):
    """What draft and verify spans add up to. They name only their round, so they are kept by trace."""

    draft_ns: int = 0
    transfer_ns: int = 0
    verify_ns: int = 0
    late_rounds: int = 0
    drafter_wait_ns: int = 0


def read_requests(batches: Iterable[Batch]) -> Iterator[RequestRecord]:
    """Yield a record for each request. Those of an earlier release are held until the spans end."""
    older = _OlderRequests()
    for replica, spans in batches:
        counted: set[str] = set()  # the traces of this batch whose other spans can be passed over
        for span in spans:
            if span.name == "foredraft.request":
                values = span.values()
                record = _record(span, replica, values)
                if _ROUNDS_TOTAL in values:
                    counted.add(span.trace_id)
                    yield record
                elif span.span_id in older.records:  # this is a copy, and its rounds must not count again
                    counted.add(span.trace_id)
                else:
                    older.records[span.span_id] = record
            elif span.name == "foredraft.gateway" and span.count(REQUESTS_ATTRIBUTE):
                yield _unanswered_record(span, replica)
            elif span.trace_id not in counted:
                older.add(span, replica)
    yield from older.completed()


def _unanswered_record(span: StoredSpan, gateway: str) -> RequestRecord:
    record = _record(span, gateway, span.values())
    record.unanswered = span.count(REQUESTS_ATTRIBUTE)
    record.queue_ns = record.duration_ns
    record.gateway_ns = record.duration_ns
    return record


def _record(span: StoredSpan, replica: str, values: Mapping[str, StoredValue]) -> RequestRecord:
    def count(key: str) -> int:
        return _as_count(values.get(key))

    def text(key: str) -> str:
        return str(values.get(key) or "")

    def counts(key: str) -> list[int]:
        items = values.get(key)
        return [_as_count(item) for item in items[:MAX_POSITIONS]] if isinstance(items, list) else []

    finish_reasons = values.get("gen_ai.response.finish_reasons")
    usual = values.get("foredraft.usual_accepted_length")
    return RequestRecord(
        trace_id=span.trace_id,
        span_id=span.span_id,
        replica=replica,
        start_ns=span.start,
        duration_ns=span.nanoseconds,
        response_id=text("gen_ai.response.id"),
        model=text("gen_ai.response.model") or text("foredraft.adapter") or text("gen_ai.request.model"),
        method=text("foredraft.method"),
        drafter_version=count(VERSION_ATTRIBUTE) if VERSION_ATTRIBUTE in values else None,
        tags={key.removeprefix(TAG_PREFIX): text(key) for key in values if key.startswith(TAG_PREFIX)},
        dropped_tags=count("foredraft.dropped_tags"),
        status=count("http.response.status_code"),
        error=text("error.type"),
        verdict=text("foredraft.slo"),
        attempt=count("foredraft.attempt") or 1,
        prompt_tokens=count("gen_ai.usage.input_tokens"),
        tokens=count("gen_ai.usage.output_tokens"),
        sequences=max(len(finish_reasons), 1) if isinstance(finish_reasons, list) else 1,
        ttft_ns=count("foredraft.ttft_ns") if "foredraft.ttft_ns" in values else None,
        rounds=count(_ROUNDS_TOTAL),
        late_rounds=count("foredraft.total.late_rounds"),
        late_accepted=count("foredraft.total.late_accepted"),
        proposed=count("foredraft.total.proposed"),
        accepted=count("foredraft.total.accepted"),
        proposed_by_position=counts("foredraft.total.proposed_by_position"),
        accepted_by_position=counts("foredraft.total.accepted_by_position"),
        usual_accepted_length=usual if isinstance(usual, int | float) and math.isfinite(usual) else 0,
        batch_size=count("foredraft.mean_batch_size"),
        queue_ns=count("foredraft.total.queue_ns"),
        gateway_ns=count("foredraft.total.gateway_ns"),
        failover_ns=count("foredraft.total.failover_ns"),
        prefill_ns=count("foredraft.total.prefill_ns"),
        longest_prefill_ns=count("foredraft.longest_prefill_ns") or count("foredraft.total.prefill_ns"),
        round_ns=count("foredraft.total.round_ns"),
        draft_ns=count("foredraft.total.draft_ns"),
        transfer_ns=count("foredraft.total.transfer_ns"),
        verify_ns=count("foredraft.total.verify_ns"),
        drafter_wait_ns=count("foredraft.total.drafter_wait_ns"),
    )


def _as_count(value: StoredValue) -> int:
    return max(value, 0) if isinstance(value, int) else 0


class _OlderRequests:
    """The requests whose spans have no totals, and the sums of all the spans that may be theirs."""

    def __init__(self) -> None:
        self.records: dict[str, RequestRecord] = {}  # by span id
        self._steps: dict[str, _Steps] = {}  # by the id of the request's span
        self._parts: dict[tuple[str, str], _Parts] = {}  # by trace and replica
        self._late_rounds: set[str] = set()  # the ids of their spans

    def add(self, span: StoredSpan, replica: str) -> None:
        match span.name:
            case "foredraft.verify":
                self._parts_of(span, replica).verify_ns += span.nanoseconds
            case "foredraft.draft":
                parts = self._parts_of(span, replica)
                transfer_ns = min(span.count("foredraft.transfer_ns"), span.nanoseconds)
                parts.transfer_ns += transfer_ns
                parts.draft_ns += span.nanoseconds - transfer_ns
                if span.get("foredraft.outcome") not in (None, "answered"):
                    self._late_rounds.add(span.parent_span_id)
                    parts.late_rounds += 1
                    parts.drafter_wait_ns += span.nanoseconds
            case "foredraft.round":
                steps = self._steps_of(span)
                steps.outcomes[span.count("foredraft.proposed"), span.count("foredraft.accepted")] += 1
                steps.round_ns += span.nanoseconds
                steps.batch_sizes += span.count("foredraft.batch_size")
                if span.get("foredraft.source") == "lookup":
                    steps.looked_up[span.span_id] = span.count("foredraft.accepted")
            case "foredraft.prefill":
                steps = self._steps_of(span)
                steps.prefill_ns += span.nanoseconds
                steps.longest_prefill_ns = max(steps.longest_prefill_ns, span.nanoseconds)
                if steps.prefill_start_ns is None or span.start < steps.prefill_start_ns:
                    steps.prefill_start_ns = span.start

    def completed(self) -> Iterator[RequestRecord]:
        """Yield each record with its totals. Requests of one trace and replica share their parts by time."""
        round_ns_by_trace: Counter[tuple[str, str]] = Counter()
        for record in self.records.values():
            steps = self._steps.get(record.span_id) or _Steps()
            _add_steps(record, steps)
            late_lookups = steps.looked_up.keys() & self._late_rounds
            record.late_accepted = sum(steps.looked_up[round_id] for round_id in late_lookups)
            round_ns_by_trace[record.trace_id, record.replica] += record.round_ns
        for record in self.records.values():
            key = (record.trace_id, record.replica)
            if key in self._parts and record.round_ns:
                _add_parts(record, self._parts[key], share=record.round_ns / round_ns_by_trace[key])
            yield record

    def _steps_of(self, span: StoredSpan) -> _Steps:
        if span.parent_span_id not in self._steps:
            self._steps[span.parent_span_id] = _Steps()
        return self._steps[span.parent_span_id]

    def _parts_of(self, span: StoredSpan, replica: str) -> _Parts:
        return self._parts.setdefault((span.trace_id, replica), _Parts())


def _add_steps(record: RequestRecord, steps: _Steps) -> None:
    record.rounds = steps.outcomes.total()
    record.proposed = sum(proposed * count for (proposed, _), count in steps.outcomes.items())
    record.accepted = sum(accepted * count for (_, accepted), count in steps.outcomes.items())
    record.proposed_by_position, record.accepted_by_position = count_by_position(steps.outcomes)
    record.batch_size = round(steps.batch_sizes / max(record.rounds, 1))
    record.round_ns = steps.round_ns
    record.prefill_ns = steps.prefill_ns
    record.longest_prefill_ns = steps.longest_prefill_ns
    if steps.prefill_start_ns is None:
        record.queue_ns = record.duration_ns
    else:
        record.queue_ns = max(steps.prefill_start_ns - record.start_ns, 0)
        record.ttft_ns = record.queue_ns + steps.longest_prefill_ns if record.tokens else None


def _add_parts(record: RequestRecord, parts: _Parts, share: float) -> None:
    record.draft_ns = round(share * parts.draft_ns)
    record.transfer_ns = round(share * parts.transfer_ns)
    record.verify_ns = round(share * parts.verify_ns)
    record.late_rounds = round(share * parts.late_rounds)
    record.drafter_wait_ns = round(share * parts.drafter_wait_ns)
