"""Turn one request's round records into its spans. docs/tracing.md lists their attributes.

    foredraft.request
        foredraft.prefill
        foredraft.round             one for each decoding step
            foredraft.draft
                foredraft.drafter   only with a remote drafter
            foredraft.verify
        foredraft.merged_rounds     in place of the rounds that the trace has no room for

An engine step verifies first, and then drafts for the next step. A round's span shows cause and effect
instead: it pairs the verify of one record with the draft of the record before.
"""

import math
import sys
from collections.abc import Callable, Iterator
from itertools import islice

from foredraft.telemetry.records import Interval, RemoteDraft, Round
from foredraft.telemetry.tracing.budget import Detail
from foredraft.telemetry.tracing.gathered import RequestTrace
from foredraft.telemetry.tracing.outcome import RequestOutcome, SequenceRecords, sum_up, total_attributes
from foredraft.telemetry.tracing.span import Attributes, Span, server_span
from foredraft.telemetry.tracing.sums import RoundSums, combine, draft_of, regroup, sum_rounds

TokenText = Callable[[int], str]  # gives the text of a token id

_EVERY_ROUND = Detail(sys.maxsize)
_FEWEST_SPANS_OF_A_SEQUENCE = 2  # its prefill, and its merged rounds
_SHARE_FOR_MERGED = 0.25  # of a sequence's spans, at most, if it has single rounds too


def build_spans(
    trace: RequestTrace,
    token_text: TokenText | None,
    detail: Detail = _EVERY_ROUND,
    outcome: RequestOutcome | None = None,
) -> list[Span]:
    """Return the request's spans, each parent before its children.

    With `token_text`, they also hold the prompts, the outputs and each single round's tokens.
    """
    if not trace.generates:  # it is left out of requests' figures
        return [_root_span("foredraft.tokenizer", trace, trace.attributes)]
    outcome = outcome or sum_up(trace)
    request = _request_span(trace, outcome, capture_text=token_text is not None)
    spans = [request]

    sequences = list(outcome.sequences.items())
    room = detail.most_spans - 1
    shown = len(sequences)
    if shown * _FEWEST_SPANS_OF_A_SEQUENCE > room:
        room -= 1  # for the span of the others
        shown = room // _FEWEST_SPANS_OF_A_SEQUENCE
    for index, sequence in sequences[:shown]:
        spans.extend(_SequenceSpans(request, index, sequence, token_text).build(detail, room // shown))
    if shown < len(sequences):
        spans.append(_other_sequences_span(request, [sequence for _, sequence in sequences[shown:]]))
    return spans


def _request_span(trace: RequestTrace, outcome: RequestOutcome, capture_text: bool) -> Span:
    choices = trace.choices.values()
    attributes: Attributes = {
        **trace.attributes,
        "gen_ai.usage.input_tokens": trace.input_tokens,
        "gen_ai.usage.output_tokens": sum(choice.delivered for choice in choices),
        "gen_ai.response.finish_reasons": [choice.finish_reason or "abort" for choice in choices],
        **total_attributes(trace, outcome),
    }
    if capture_text:
        attributes["foredraft.prompts"] = trace.prompts
        attributes["foredraft.outputs"] = [choice.text for choice in choices]
    return _root_span("foredraft.request", trace, attributes)


def _root_span(name: str, trace: RequestTrace, attributes: Attributes) -> Span:
    span = server_span(name, trace.context, trace.ended_ns, attributes)
    span.fail(trace.error)
    return span


class _SequenceSpans:
    """Builds the spans of one choice, going through its records and its delivered tokens together."""

    def __init__(
        self, request: Span, index: int, sequence: SequenceRecords, token_text: TokenText | None
    ) -> None:
        self._request = request
        self._index = index
        self._sequence = sequence
        self._token_text = token_text
        # The delivered tokens that no span has accounted for yet.
        self._tokens_left = sequence.choice.delivered
        self._token_ids = iter(sequence.choice.token_ids)

    def build(self, detail: Detail, most_spans: int) -> Iterator[Span]:
        """Yield the prefill, then as many rounds as there is room for, and then the others merged."""
        sequence = self._sequence
        yield self._prefill_span()
        room = most_spans - 1
        if not detail.has_single_rounds:
            yield from self._merged_spans(first=0, most=min(detail.most_merged, room))
            return

        most_merged = min(detail.most_merged, math.ceil(_SHARE_FOR_MERGED * room))
        records_before = [sequence.chunks[-1], *sequence.rounds]
        counts = list(map(_count_spans, sequence.rounds, records_before))
        if sequence.later or sum(counts) > room:
            room -= most_merged
        singles = 0
        for record, previous, count in zip(sequence.rounds, records_before, counts, strict=False):
            room -= count
            if room < 0:
                break
            yield from self._round_spans(record, previous)
            singles += 1
        yield from self._merged_spans(first=singles, most=most_merged)

    def _record_before(self, round_index: int) -> Round:
        return self._sequence.rounds[round_index - 1] if round_index else self._sequence.chunks[-1]

    def _prefill_span(self) -> Span:
        chunks = self._sequence.chunks
        attributes = self._step_attributes(chunks[-1])
        attributes["foredraft.chunks"] = len(chunks)
        return self._request.child("foredraft.prefill", self._sequence.prefill, attributes)

    def _round_spans(self, record: Round, previous: Round) -> Iterator[Span]:
        draft = draft_of(record, previous)
        time = Interval((draft or record.verify).start, record.verify.end)
        round_span = self._request.child("foredraft.round", time, self._step_attributes(record))
        yield round_span
        if draft:
            yield from _draft_spans(round_span, draft, previous.remote, record.request)
        yield round_span.child("foredraft.verify", record.verify, {})

    def _merged_spans(self, first: int, most: int) -> Iterator[Span]:
        """Yield at most so many spans, which together hold the rounds from the one at index `first`."""
        for sums in self._merge(first, most):
            span = _merged_span(self._request, sums, self._take_tokens(sums.committed))
            span.attributes["foredraft.choice"] = self._index
            yield span

    def _merge(self, first: int, most: int) -> list[RoundSums]:
        sequence = self._sequence
        rounds_left = sequence.sums.rounds - first
        if not rounds_left:
            return []
        if first == 0 and most == 1:
            return [sequence.sums]
        size = math.ceil(rounds_left / most)
        parts = [
            sum_rounds(sequence.rounds[start : start + size], self._record_before(start))
            for start in range(first, len(sequence.rounds), size)
        ]
        return regroup(parts + sequence.later, most)

    def _take_tokens(self, committed: int) -> int:
        """Account for some committed tokens, and return how many of them were delivered."""
        delivered = min(committed, self._tokens_left)
        self._tokens_left -= delivered
        return delivered

    def _step_attributes(self, record: Round) -> Attributes:
        """Account for the tokens of a prefill or of a round, and return its span's attributes."""
        committed = self._take_tokens(record.committed)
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


def _count_spans(record: Round, previous: Round) -> int:
    """Return how many spans a round takes: itself and its verify, its draft, and its drafter's work."""
    if draft_of(record, previous) is None:
        return 2
    return 4 if _has_answered(previous.remote) else 3


def _merged_span(request: Span, sums: RoundSums, committed: int) -> Span:
    attributes: Attributes = {
        "foredraft.rounds": sums.rounds,
        "foredraft.proposed": sums.proposed,
        "foredraft.accepted": sums.accepted,
        "foredraft.committed": committed,
        "foredraft.batch_size": sums.mean_batch_size,
        "foredraft.verify_ns": sums.verify_ns,
    }
    optional = {
        "foredraft.draft_ns": sums.draft_ns,
        "foredraft.transfer_ns": sums.transfer_ns,
        "foredraft.late_rounds": sums.late_rounds,
    }
    attributes |= {key: value for key, value in optional.items() if value}
    return request.child("foredraft.merged_rounds", Interval(sums.start, sums.end), attributes)


def _other_sequences_span(request: Span, sequences: list[SequenceRecords]) -> Span:
    """Return one span for all of the sequences that have none of their own, their prefills included."""
    sums = combine([sequence.sums for sequence in sequences])
    sums.start = min([sequence.prefill.start for sequence in sequences])
    sums.end = max(sums.end, *[sequence.prefill.end for sequence in sequences])
    delivered = sum([min(each.choice.delivered, each.choice.committed) for each in sequences])
    span = _merged_span(request, sums, delivered)
    span.attributes["foredraft.choices"] = len(sequences)
    return span


def _has_answered(remote: RemoteDraft | None) -> bool:
    return remote is not None and remote.outcome == "answered" and bool(remote.drafter)


def _draft_spans(parent: Span, time: Interval, remote: RemoteDraft | None, request: str) -> list[Span]:
    """Return the draft span and, if a remote drafter answered, the span of that drafter's own work."""
    draft = parent.child("foredraft.draft", time, {})
    if remote is None:
        return [draft]
    draft.attributes["foredraft.outcome"] = remote.outcome
    if not _has_answered(remote):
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
    span = draft.child("foredraft.drafter", Interval(start, end), attributes)
    span.drafter = (remote.drafter, remote.node)
    return span
