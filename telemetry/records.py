"""The round record, and the two messages from which it is put together.

The scheduler knows a step's token counts and the worker its times. They may be different processes, and
a GPU's times are known only later, so each reports on its own and `channel.RoundReader` joins them.
"""

from collections.abc import Sequence

import msgspec

ENGINE_SHIFT = 40  # above this bit, a step's number names its engine: data-parallel ones share a reader


class StepCounts(msgspec.Struct, array_like=True, tag=0, gc=False):
    """Columns by request, which the step loop can fill without a loop in Python."""

    step: int
    requests: list[str]
    proposed: list[int]
    sampled: list[int]  # accepted drafts and the target's own token; 0 in the middle of a prefill
    had: list[int]  # output tokens before the step
    has: list[int]
    length: int = 0  # of the proposals that it drafted
    prefill_tokens: int = 0
    waiting: int = 0  # requests
    unsynced: frozenset[str] = frozenset()  # requests of which the drafter has missed a part


class Interval(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Nanoseconds since the Unix epoch."""

    start: int
    end: int


class RemoteDraft(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One exchange with a drafter. It holds durations only, since the two hosts' clocks may differ."""

    outcome: str  # answered, timeout or unavailable
    drafter: str = ""  # its replica
    node: str = ""
    transfer_ns: int = 0  # packing, both directions and unpacking
    queue_ns: int = 0
    compute_ns: int = 0
    hits: dict[str, bool] = {}  # with overlap: whether a request's drafts were ready


class StepTimes(msgspec.Struct, array_like=True, tag=1, gc=False):
    """A step verifies the last proposals, then drafts the next ones."""

    step: int
    verify: Interval
    draft: Interval | None
    remote: RemoteDraft | None = None
    proposals: dict[str, list[int]] = {}  # those that it verified, if text is captured


class Round(msgspec.Struct, frozen=True, gc=False):
    """One request's share of one engine step."""

    request: str
    prefill: bool
    proposed: int  # drafts that the target verified
    accepted: int
    committed: int  # accepted and the target's own token, less any past the end of the reply
    batch_size: int
    verify: Interval
    next_draft: Interval | None  # drafting the proposal that the request's next round verifies
    remote: RemoteDraft | None = None  # how `next_draft` went, in disaggregated placement
    proposal: Sequence[int] = ()


class Step(msgspec.Struct, frozen=True):
    """One engine step: its round records, and what `StepCounts` and `StepTimes` say of it as a whole."""

    number: int
    rounds: list[Round]
    decoding: list[Round]  # those that are no prefill
    verify: Interval
    draft: Interval | None
    remote: RemoteDraft | None
    length: int
    prefill_tokens: int
    waiting: int
    unsynced: frozenset[str]


def join(counts: StepCounts, times: StepTimes) -> Step:
    spans = (times.verify, times.draft, times.remote)
    columns = (counts.requests, counts.proposed, counts.sampled, counts.had, counts.has)
    rows = [
        (name, not had, proposed if committed else 0, sampled - 1 if committed else 0, committed)
        for name, proposed, sampled, had, has in zip(*columns, strict=False)
        if (committed := (has - had) * bool(sampled)) or not had
    ]
    rounds = [Round(*row, len(rows), *spans, times.proposals.get(row[0], ())) for row in rows]
    decoding = [record for record in rounds if not record.prefill]
    return Step(
        counts.step,
        rounds,
        decoding,
        *spans,
        counts.length,
        counts.prefill_tokens,
        counts.waiting,
        counts.unsynced,
    )


class Totals(msgspec.Struct):
    """Counts over every decoding round, whatever the trace sampling."""

    rounds: int = 0
    proposed: int = 0
    accepted: int = 0
    committed: int = 0
    rounds_without_drafter: int = 0  # it was late or away
    drafter_timeouts: int = 0  # steps
    overlap_hits: int = 0
    overlap_misses: int = 0

    def add(self, record: Round) -> None:
        self.rounds += not record.prefill
        self.proposed += record.proposed
        self.accepted += record.accepted
        self.committed += record.committed
        if record.remote and record.remote.outcome != "answered":
            self.rounds_without_drafter += not record.prefill
        elif record.remote and (hit := record.remote.hits.get(record.request)) is not None:
            self.overlap_hits, self.overlap_misses = self.overlap_hits + hit, self.overlap_misses + (not hit)
