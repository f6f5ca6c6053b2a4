"""Turn one request's round records into its spans. docs/tracing.md lists the names and attributes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile

import msgspec

from foredraft.telemetry.context import TraceContext, new_span_id
from foredraft.telemetry.records import Interval, RemoteDraft, Round

Value = str | int | float | bool | list[str]
Attributes = dict[str, Value]
TokenText = Callable[[int], str]


class Span(msgspec.Struct, gc=False):
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    time: Interval
    attributes: Attributes
    is_server: bool = False
    error: str | None = None
    drafter: tuple[str, str] | None = None  # the replica and node, for work that a drafter did


@dataclass
class Choice:
    """One generated sequence of a reply."""

    rounds: list[Round] = field(default_factory=list)
    delivered: int = 0  # tokens in the reply; the engine runs past a stop string until it hears of it
    finish_reason: str | None = None
    text: str = ""  # these two only if text is captured
    token_ids: list[int] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return sum(record.committed for record in self.rounds) >= self.delivered


@dataclass(eq=False)
class RequestTrace:
    context: TraceContext
    attributes: Attributes
    choices: dict[str, Choice] = field(default_factory=dict)  # by the engine's request id
    input_tokens: int = 0
    prompts: list[str] = field(default_factory=list)
    ended_ns: int = 0
    error: str | None = None


def build_spans(trace: RequestTrace, token_text: TokenText | None) -> list[Span]:
    """With `token_text`, the spans hold the prompts, the outputs and each round's tokens."""
    choices = list(trace.choices.values())
    attributes: Attributes = {
        **trace.attributes,
        "gen_ai.usage.input_tokens": trace.input_tokens,
        "gen_ai.usage.output_tokens": sum(choice.delivered for choice in choices),
        "gen_ai.response.finish_reasons": [choice.finish_reason or "abort" for choice in choices],
    }
    if trace.error:
        attributes["error.type"] = trace.error
    if token_text:
        attributes["foredraft.prompts"] = trace.prompts
        attributes["foredraft.outputs"] = [choice.text for choice in choices]
    context, span_id = trace.context, new_span_id()
    time = Interval(context.received_ns, max(trace.ended_ns, context.received_ns))
    request = Span(
        "foredraft.request", context.trace_id, span_id, context.parent_id, time, attributes, True, trace.error
    )
    return [
        request,
        *(
            span
            for index, choice in enumerate(choices)
            for span in _choice_spans(request, index, choice, token_text)
        ),
    ]


def _child(parent: Span, name: str, time: Interval, attributes: Attributes) -> Span:
    return Span(name, parent.trace_id, new_span_id(), parent.span_id, time, attributes)


def _choice_spans(request: Span, index: int, choice: Choice, token_text: TokenText | None) -> Iterator[Span]:
    tokens = iter(choice.token_ids)

    def counts(record: Round, committed: int) -> Attributes:
        drafts: Attributes = {"foredraft.proposed": record.proposed, "foredraft.accepted": record.accepted}
        texts: Attributes = {}
        if token_text:
            own = [token_text(token) for token in islice(tokens, committed)]
            rejected = [token_text(token) for token in record.proposal[record.accepted :] if token >= 0]
            kinds = {
                "accepted": own[: record.accepted],
                "rejected": rejected,
                "target": own[record.accepted :],
            }
            texts = {f"foredraft.{kind}_tokens": found for kind, found in kinds.items()}
        return (
            texts
            | (drafts if record.proposed or not record.prefill else {})
            | {
                "foredraft.committed": committed,
                "foredraft.batch_size": record.batch_size,
                "foredraft.choice": index,
            }
        )

    chunks = list(takewhile(lambda record: record.prefill, choice.rounds))
    if not chunks:
        return
    previous, left = chunks[-1], choice.delivered
    committed = min(previous.committed, left)
    time = Interval(chunks[0].verify.start, previous.verify.end)
    yield _child(
        request, "foredraft.prefill", time, counts(previous, committed) | {"foredraft.chunks": len(chunks)}
    )
    for record in choice.rounds[len(chunks) :]:
        if not (left := left - committed):
            return
        committed = min(record.committed, left)
        draft = previous.next_draft if record.proposed or previous.remote else None
        time = Interval((draft or record.verify).start, record.verify.end)
        yield (span := _child(request, "foredraft.round", time, counts(record, committed)))
        if draft:
            yield from _draft_spans(span, draft, previous.remote, record.request)
        yield _child(span, "foredraft.verify", record.verify, {})
        previous = record


def _draft_spans(parent: Span, time: Interval, remote: RemoteDraft | None, request: str) -> Iterator[Span]:
    attributes: Attributes = {"foredraft.outcome": remote.outcome} if remote else {}
    if not (remote and remote.outcome == "answered" and remote.drafter):
        yield _child(parent, "foredraft.draft", time, attributes)
        return
    attributes["foredraft.transfer_ns"] = remote.transfer_ns
    if request in remote.hits:
        attributes["foredraft.overlap"] = "hit" if remote.hits[request] else "miss"
    yield (draft := _child(parent, "foredraft.draft", time, attributes))
    # Centred in the target's wait, so that it nests whatever the drafter's own clock says.
    spent = remote.queue_ns + remote.compute_ns
    start = time.start + max(time.end - time.start - spent, 0) // 2
    times: Attributes = {"foredraft.queue_ns": remote.queue_ns, "foredraft.compute_ns": remote.compute_ns}
    span = _child(draft, "foredraft.drafter", Interval(start, min(start + spent, time.end)), times)
    span.drafter = (remote.drafter, remote.node)
    yield span


def by_resource(spans: Iterable[Span], own: Attributes) -> Iterator[tuple[Attributes, list[Span]]]:
    """The spans, grouped under the replica that did their work."""
    groups: dict[tuple[str, str] | None, list[Span]] = {}
    for span in spans:
        groups.setdefault(span.drafter, []).append(span)
    for drafter, group in groups.items():
        if drafter is None:
            yield own, group
        else:
            service = f"{own['service.name']}-drafter"
            yield {"service.name": service, "service.instance.id": drafter[0], "host.id": drafter[1]}, group
