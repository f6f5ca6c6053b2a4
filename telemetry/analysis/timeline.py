"""One trace's requests, round by round. Times are seconds from the start of each request."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypedDict

from foredraft.telemetry.analysis.stored import StoredSpan, StoredValue

TOKEN_KINDS = ("accepted", "rejected", "target")  # in the order that a round drafts and decides them


class TimelineStep(TypedDict):
    """A request's prefill, or one of its rounds."""

    kind: str  # prefill or round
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


def timelines(batches: Iterable[tuple[str, list[StoredSpan]]]) -> list[Timeline]:
    """Return the timeline of each request in the batches that `TraceFiles.spans` yields, earliest first."""
    children: defaultdict[str, list[StoredSpan]] = defaultdict(list)  # by their parent's span id
    requests: list[tuple[str, StoredSpan]] = []
    for replica, spans in batches:
        for span in spans:
            children[span.parent_span_id].append(span)
            if span.name == "foredraft.request":
                requests.append((replica, span))

    requests.sort(key=_start_of)
    return [_timeline(replica, request, children) for replica, request in requests]


def _start_of(replica_and_request: tuple[str, StoredSpan]) -> int:
    _, request = replica_and_request
    return request.start


def _timeline(replica: str, request: StoredSpan, children: defaultdict[str, list[StoredSpan]]) -> Timeline:
    steps = sorted(children[request.span_id], key=lambda span: (span.count("foredraft.choice"), span.start))
    queue_end = min((span.start for span in steps), default=request.end)
    return Timeline(
        trace_id=request.trace_id,
        replica=replica,
        seconds=request.nanoseconds / 1e9,
        queue_seconds=(queue_end - request.start) / 1e9,
        model=request.get("gen_ai.request.model"),
        method=request.get("foredraft.method"),
        prompt_tokens=request.count("gen_ai.usage.input_tokens"),
        output_tokens=request.count("gen_ai.usage.output_tokens"),
        error=request.get("error.type"),
        steps=[_step(span, children[span.span_id], origin_ns=request.start) for span in steps],
    )


def _step(span: StoredSpan, parts: list[StoredSpan], origin_ns: int) -> TimelineStep:
    by_name = {part.name: part for part in parts}
    verify = by_name.get("foredraft.verify")
    draft = by_name.get("foredraft.draft")
    transfer_ns = min(draft.count("foredraft.transfer_ns"), draft.nanoseconds) if draft else 0
    return TimelineStep(
        kind=span.name.removeprefix("foredraft."),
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


def _captured_tokens(span: StoredSpan) -> dict[str, list[str]]:
    tokens: dict[str, list[str]] = {}
    for kind in TOKEN_KINDS:
        texts = span.get(f"foredraft.{kind}_tokens")
        if isinstance(texts, list):
            tokens[kind] = [str(text) for text in texts]
    return tokens
