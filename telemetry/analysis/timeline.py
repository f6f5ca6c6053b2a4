"""One trace's requests, round by round. Times are seconds from the start of each request."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypedDict

from foredraft.telemetry.analysis.causes import LikelyCause, likeliest_cause
from foredraft.telemetry.analysis.requests import RequestRecord, read_requests
from foredraft.telemetry.analysis.stored import Batch, StoredSpan, StoredValue

TOKEN_KINDS = ("accepted", "rejected", "target")  # in the order that a round drafts and decides them
_STEP_NAMES = ("foredraft.prefill", "foredraft.round", "foredraft.merged_rounds")


class TimelineStep(TypedDict):
    """A request's prefill, one of its rounds, or several rounds that were merged."""

    kind: str  # prefill, round or merged_rounds
    rounds: int  # that it stands for
    start: float
    seconds: float
    draft_seconds: float  # without the transfer
    transfer_seconds: float
    verify_seconds: float
    outcome: StoredValue  # of the exchange with a remote drafter, if there was one
    choice: int
    batch_size: int
    proposed: int
    accepted: int
    committed: int
    tokens: dict[str, list[str]]  # for each of `TOKEN_KINDS`; empty unless text was captured


class Timeline(TypedDict):
    """One request, and its steps in order of choice and then of time."""

    trace_id: str
    replica: str
    seconds: float
    queue_seconds: float
    model: StoredValue
    method: StoredValue
    prompt_tokens: int
    output_tokens: int
    error: StoredValue
    steps: list[TimelineStep]
    span_id: str
    response_id: str
    status: int  # HTTP's, or 0 if the reply never began
    tags: dict[str, str]
    ttft_seconds: float | None
    slo: str  # a `SloVerdict`, or empty
    attempt: int
    cause: LikelyCause


class SpanTree:
    """Some spans, by their names and by their parents. One that has been read twice is there once."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self.replica_of: dict[str, str] = {}  # by span id
        self.children: defaultdict[str, list[StoredSpan]] = defaultdict(list)  # by their parent's span id
        self._by_name: defaultdict[str, list[StoredSpan]] = defaultdict(list)
        for replica, spans in batches:
            for span in spans:
                if span.span_id not in self.replica_of:
                    self.replica_of[span.span_id] = replica
                    self.children[span.parent_span_id].append(span)
                    self._by_name[span.name].append(span)

    def named(self, name: str) -> list[StoredSpan]:
        """Return the spans of one name, earliest first."""
        return sorted(self._by_name[name], key=lambda span: span.start)

    def record_of(self, span: StoredSpan) -> RequestRecord:
        """Return the record of the request that a span stands for."""
        steps = [step for step in self.children[span.span_id] if step.name in _STEP_NAMES]
        parts = [part for step in steps for part in self.children[step.span_id]]
        (record,) = read_requests([(self.replica_of[span.span_id], [span, *steps, *parts])])
        return record


def timelines(batches: Iterable[Batch]) -> list[Timeline]:
    """Return the timeline of each request in the batches that `TraceFiles.spans` yields, earliest first."""
    tree = SpanTree(batches)
    return [_timeline(request, tree) for request in tree.named("foredraft.request")]


def _timeline(request: StoredSpan, tree: SpanTree) -> Timeline:
    record = tree.record_of(request)
    steps = [span for span in tree.children[request.span_id] if span.name in _STEP_NAMES]
    steps.sort(key=_place_of)
    return Timeline(
        trace_id=request.trace_id,
        replica=record.replica,
        seconds=request.nanoseconds / 1e9,
        queue_seconds=record.queue_ns / 1e9,
        model=request.get("gen_ai.request.model"),
        method=request.get("foredraft.method"),
        prompt_tokens=record.prompt_tokens,
        output_tokens=record.tokens,
        error=request.get("error.type"),
        steps=[_step(span, tree.children[span.span_id], origin_ns=request.start) for span in steps],
        span_id=request.span_id,
        response_id=record.response_id,
        status=record.status,
        tags=record.tags,
        ttft_seconds=None if record.ttft_ns is None else record.ttft_ns / 1e9,
        slo=record.verdict,
        attempt=record.attempt,
        cause=likeliest_cause(record),
    )


def _place_of(step: StoredSpan) -> tuple[int, int, int]:
    """The span that stands for several choices goes last."""
    return step.count("foredraft.choices"), step.count("foredraft.choice"), step.start


def _step(span: StoredSpan, parts: list[StoredSpan], origin_ns: int) -> TimelineStep:
    by_name = {part.name: part for part in parts}
    verify = by_name.get("foredraft.verify")
    draft = by_name.get("foredraft.draft")
    transfer_ns = min(draft.count("foredraft.transfer_ns"), draft.nanoseconds) if draft else 0
    step = TimelineStep(
        kind=span.name.removeprefix("foredraft."),
        rounds=int(span.name == "foredraft.round"),
        start=(span.start - origin_ns) / 1e9,
        seconds=span.nanoseconds / 1e9,
        draft_seconds=(draft.nanoseconds - transfer_ns) / 1e9 if draft else 0,
        transfer_seconds=transfer_ns / 1e9,
        verify_seconds=verify.nanoseconds / 1e9 if verify else 0,
        outcome=draft.get("foredraft.outcome") if draft else None,
        choice=span.count("foredraft.choice"),
        batch_size=span.count("foredraft.batch_size"),
        proposed=span.count("foredraft.proposed"),
        accepted=span.count("foredraft.accepted"),
        committed=span.count("foredraft.committed"),
        tokens=_captured_tokens(span),
    )
    if span.name == "foredraft.merged_rounds":
        step["rounds"] = span.count("foredraft.rounds")
        step["draft_seconds"] = span.count("foredraft.draft_ns") / 1e9
        step["transfer_seconds"] = span.count("foredraft.transfer_ns") / 1e9
        step["verify_seconds"] = span.count("foredraft.verify_ns") / 1e9
        late_rounds = span.count("foredraft.late_rounds")
        step["outcome"] = f"late or away in {late_rounds}" if late_rounds else None
    return step


def _captured_tokens(span: StoredSpan) -> dict[str, list[str]]:
    tokens: dict[str, list[str]] = {}
    for kind in TOKEN_KINDS:
        texts = span.get(f"foredraft.{kind}_tokens")
        if isinstance(texts, list):
            tokens[kind] = [str(text) for text in texts]
    return tokens
