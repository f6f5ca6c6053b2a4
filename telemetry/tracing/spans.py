"""Turn one request's round records into its spans. docs/tracing.md lists their attributes.

    foredraft.request
        foredraft.prefill
        foredraft.round             one for each decoding step
            foredraft.draft
                foredraft.drafter   only with a remote drafter
            foredraft.verify

An engine step verifies first, and then drafts for the next step. A round's span shows cause and effect
instead: it pairs the verify of one record with the draft of the record before.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile

import msgspec

from foredraft.telemetry.context import TraceContext, new_span_id
from foredraft.telemetry.records import Interval, RemoteDraft, Round

Value = str | int | float | bool | list[str]
Attributes = dict[str, Value]
TokenText = Callable[[int], str]  # gives the text of a token id

ADAPTER_ATTRIBUTE = "foredraft.adapter"  # of a request that uses a LoRA adapter: its name


class Span(msgspec.Struct, gc=False):
    """A finished span, ready for an exporter."""

    name: str
    trace_id: str
    span_id: str
    parent_id: str  # empty for the root of a trace
    time: Interval
    attributes: Attributes
    is_server: bool = False
    error: str | None = None
    drafter: tuple[str, str] | None = None  # the replica and the node, for work that a remote drafter did


@dataclass
class Choice:
    """One generated sequence of a reply."""

    rounds: list[Round] = field(default_factory=list)
    # The tokens in the reply. The engine may commit more: it runs past a stop string until it hears of it.
    delivered: int = 0
    finish_reason: str | None = None
    # These two are filled only if text is captured.
    text: str = ""
    token_ids: list[int] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        """Whether the records of every delivered token have arrived."""
        return sum(record.committed for record in self.rounds) >= self.delivered


@dataclass(eq=False)
class RequestTrace:
    """Everything that is gathered about one request while it runs, from which its spans are built."""

    context: TraceContext
    attributes: Attributes
    choices: dict[str, Choice] = field(default_factory=dict)  # by the engine's request id
    input_tokens: int = 0
    prompts: list[str] = field(default_factory=list)  # only if text is captured
    ended_ns: int = 0
    error: str | None = None
    generates: bool = True  # False for a call that only the tokenizer answers
    longest_prefill: int = 0  # the most tokens of one of its prompts that were not in the cache


def build_spans(trace: RequestTrace, token_text: TokenText | None) -> list[Span]:
    """Return the request's spans, each parent before its children.

    With `token_text`, they also hold the prompts, the outputs and each round's tokens.
    """
    if not trace.generates:
        return [_tokenizer_span(trace)]
    request = _request_span(trace, capture_text=token_text is not None)
    spans = [request]
    for index, choice in enumerate(trace.choices.values()):
        spans.extend(_ChoiceSpans(request, index, choice, token_text).build())
    return spans


def by_resource(spans: Iterable[Span], own: Attributes) -> Iterator[tuple[Attributes, list[Span]]]:
    """Group spans under the resource of whoever did their work: the target's `own`, or a drafter's."""
    groups: dict[tuple[str, str] | None, list[Span]] = {}
    for span in spans:
        groups.setdefault(span.drafter, []).append(span)

    for drafter, group in groups.items():
        if drafter is None:
            yield own, group
        else:
            replica, node = drafter
            resource: Attributes = {
                "service.name": f"{own['service.name']}-drafter",
                "service.instance.id": replica,
                "host.id": node,
            }
            yield resource, group


def _tokenizer_span(trace: RequestTrace) -> Span:
    """Return the one span of a call that asks for no tokens. It is left out of requests' figures."""
    attributes = dict(trace.attributes)
    if trace.error:
        attributes["error.type"] = trace.error
    return _root_span("foredraft.tokenizer", trace, attributes)


def _request_span(trace: RequestTrace, capture_text: bool) -> Span:
    choices = trace.choices.values()
    attributes: Attributes = {
        **trace.attributes,
        "gen_ai.usage.input_tokens": trace.input_tokens,
        "gen_ai.usage.output_tokens": sum(choice.delivered for choice in choices),
        "gen_ai.response.finish_reasons": [choice.finish_reason or "abort" for choice in choices],
    }
    if trace.error:
        attributes["error.type"] = trace.error
    if capture_text:
        attributes["foredraft.prompts"] = trace.prompts
        attributes["foredraft.outputs"] = [choice.text for choice in choices]
    return _root_span("foredraft.request", trace, attributes)


def _root_span(name: str, trace: RequestTrace, attributes: Attributes) -> Span:
    context = trace.context
    return Span(
        name=name,
        trace_id=context.trace_id,
        span_id=new_span_id(),
        parent_id=context.parent_id,
        time=Interval(context.received_ns, max(trace.ended_ns, context.received_ns)),
        attributes=attributes,
        is_server=True,
        error=trace.error,
    )


class _ChoiceSpans:
    """Builds the spans of one choice, going through its records and its delivered tokens together."""

    def __init__(self, request: Span, index: int, choice: Choice, token_text: TokenText | None) -> None:
        self._request = request
        self._index = index
        self._records = choice.rounds
        self._token_text = token_text
        # The delivered tokens that no span has accounted for yet.
        self._tokens_left = choice.delivered
        self._token_ids = iter(choice.token_ids)

    def build(self) -> Iterator[Span]:
        """Yield the prefill, and then each round up to the last delivered token."""
        chunks = list(takewhile(lambda record: record.prefill, self._records))
        if not chunks:
            return
        yield self._prefill_span(chunks)

        previous = chunks[-1]
        for record in self._records[len(chunks) :]:
            if self._tokens_left == 0:
                return
            yield from self._round_spans(record, previous)
            previous = record

    def _prefill_span(self, chunks: list[Round]) -> Span:
        attributes = self._take_tokens(chunks[-1])
        attributes["foredraft.chunks"] = len(chunks)
        time = Interval(chunks[0].verify.start, chunks[-1].verify.end)
        return _child(self._request, "foredraft.prefill", time, attributes)

    def _round_spans(self, record: Round, previous: Round) -> Iterator[Span]:
        # Drafting, and the wait for a remote drafter, belong to the round even if nothing came of them.
        has_drafted = record.proposed or record.first_draft_right is not None or previous.remote
        draft = previous.next_draft if has_drafted else None
        start = draft.start if draft else record.verify.start
        time = Interval(start, record.verify.end)
        round_span = _child(self._request, "foredraft.round", time, self._take_tokens(record))
        yield round_span
        if draft:
            yield from _draft_spans(round_span, draft, previous.remote, record.request)
        yield _child(round_span, "foredraft.verify", record.verify, {})

    def _take_tokens(self, record: Round) -> Attributes:
        """Account for the delivered tokens that the record committed, and return its span's attributes."""
        committed = min(record.committed, self._tokens_left)
        self._tokens_left -= committed

        attributes: Attributes = {}
        if self._token_text:
            kept = [self._token_text(token) for token in islice(self._token_ids, committed)]
            # A negative id is a placeholder, and has no text.
            rejected = [token for token in record.proposal[record.accepted :] if token >= 0]
            attributes["foredraft.accepted_tokens"] = kept[: record.accepted]
            attributes["foredraft.rejected_tokens"] = [self._token_text(token) for token in rejected]
            attributes["foredraft.target_tokens"] = kept[record.accepted :]
        if record.proposed or not record.prefill:
            attributes["foredraft.proposed"] = record.proposed
            attributes["foredraft.accepted"] = record.accepted
        if record.proposed:
            attributes["foredraft.source"] = "lookup" if record.copied else "drafter"
        attributes["foredraft.committed"] = committed
        attributes["foredraft.batch_size"] = record.batch_size
        attributes["foredraft.choice"] = self._index
        return attributes


def _draft_spans(parent: Span, time: Interval, remote: RemoteDraft | None, request: str) -> list[Span]:
    """Return the draft span and, if a remote drafter answered, the span of that drafter's own work."""
    draft = _child(parent, "foredraft.draft", time, {})
    if remote is None:
        return [draft]
    draft.attributes["foredraft.outcome"] = remote.outcome
    if remote.outcome != "answered" or not remote.drafter:
        return [draft]
    draft.attributes["foredraft.transfer_ns"] = remote.transfer_ns
    if request in remote.hits:
        draft.attributes["foredraft.overlap"] = "hit" if remote.hits[request] else "miss"
    return [draft, _drafter_span(draft, remote)]


def _drafter_span(draft: Span, remote: RemoteDraft) -> Span:
    """Return the drafter's span, centred in the target's wait, so that it nests whatever its clock says."""
    wait = draft.time
    drafter_ns = remote.queue_ns + remote.compute_ns
    slack_ns = max(wait.end - wait.start - drafter_ns, 0)
    start = wait.start + slack_ns // 2
    end = min(start + drafter_ns, wait.end)
    attributes: Attributes = {
        "foredraft.queue_ns": remote.queue_ns,
        "foredraft.compute_ns": remote.compute_ns,
    }
    span = _child(draft, "foredraft.drafter", Interval(start, end), attributes)
    span.drafter = (remote.drafter, remote.node)
    return span


def _child(parent: Span, name: str, time: Interval, attributes: Attributes) -> Span:
    return Span(name, parent.trace_id, new_span_id(), parent.span_id, time, attributes)
