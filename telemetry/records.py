"""The round record, and the two reports from which it is put together.

A *step* is one forward pass of the target over a batch, and a *round* is one request's share of a step.

The scheduler knows a step's token counts (`StepCounts`), and the worker knows its times (`StepTimes`). They
may be different processes, and a GPU's times are known only later. So each reports on its own, and
`channel.RoundReader` joins the two into a `Step`, which holds one `Round` for each request.
"""

from collections.abc import Sequence
from itertools import repeat

import msgspec

# Above this bit, a step's number holds its engine's index, because data-parallel engines share one reader.
ENGINE_SHIFT = 40

NO_ADAPTER = ""  # in place of a LoRA adapter's name, for a request to the target itself
_NO_FIRST_DRAFT = -1


class Interval(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A stretch of time, in nanoseconds since the Unix epoch."""

    start: int
    end: int


class RemoteDraft(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One exchange with a remote drafter. It holds durations only, since the two hosts' clocks may differ."""

    outcome: str  # answered, timeout or unavailable
    drafter: str = ""  # the Drafter replica's id
    node: str = ""  # the node that it runs on
    transfer_ns: int = 0  # packing, both directions and unpacking
    queue_ns: int = 0
    compute_ns: int = 0
    hits: dict[str, bool] = {}  # with overlap: whether each request's drafts were ready


class StepCounts(msgspec.Struct, array_like=True, tag=0, gc=False):
    """The scheduler's report of one step.

    The lists are columns with one entry a request, which the step loop can fill without a loop in Python.
    """

    step: int
    requests: list[str]
    proposed: list[int]  # drafts that the target verified
    sampled: list[int]  # accepted drafts and the target's own token; 0 in the middle of a prefill
    had: list[int]  # output tokens before the step
    has: list[int]  # output tokens after it
    length: int = 0  # the most drafts that the step asked the drafter for
    prefill_tokens: int = 0
    waiting: int = 0  # requests in the scheduler's queue
    unsynced: frozenset[str] = frozenset()  # requests of which the drafter has missed a part
    adapters: list[str] = []  # the name of each request's LoRA adapter; empty unless LoRA is enabled
    width: int | None = None  # the most tokens in the proposals that it made; by default, `length`
    skips_drafter: bool = False
    catches_up: bool = False  # the drafter also read tokens that it had skipped


class LookupProspects(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What lookups would be expected to gain in the next step, if they had the widest proposal."""

    share: float  # of the requests, those whose lookup would beat the drafter
    survival: list[float]  # of each position of those lookups, as a mean over all requests


class StepTimes(msgspec.Struct, array_like=True, tag=1, gc=False):
    """The worker's report of one step, which verifies the last proposals and then drafts the next ones."""

    step: int
    verify: Interval
    draft: Interval | None
    remote: RemoteDraft | None = None  # how `draft` went, in disaggregated placement
    proposals: dict[str, list[int]] = {}  # the token ids that it verified, by request, if text is captured
    # These two are columns, as in `StepCounts`. They are empty if all that the drafter makes is verified.
    copied: list[int] = []  # 1 if the proposal that was verified was the lookup's
    first_drafts: list[int] = []  # 1 if the drafter's was right, 0 if it was wrong, and -1 if it made none
    passes: int | None = None  # of the drafter, if it may have stopped short of the length
    prospects: LookupProspects | None = None


class Round(msgspec.Struct, frozen=True, gc=False):
    """One request's share of one engine step.

    The step verified a proposal and drafted the next, so the drafting of this round's proposal is in the
    request's previous record. Records are built by position, so a new field goes last, with a default.
    """

    request: str
    prefill: bool
    proposed: int  # drafts that the target verified
    accepted: int
    committed: int  # accepted and the target's own token, less any past the end of the reply
    batch_size: int
    verify: Interval
    next_draft: Interval | None  # drafting the proposal that the request's next round verifies
    remote: RemoteDraft | None = None  # how `next_draft` went, in disaggregated placement
    proposal: Sequence[int] = ()  # the token ids that were verified, if text is captured
    adapter: str = NO_ADAPTER  # the name of the request's LoRA adapter
    copied: bool = False  # the proposal came from the lookup, and not from the drafter
    first_draft_right: bool | None = None  # whether or not it was verified; None if the drafter made none


class Step(msgspec.Struct, frozen=True):
    """One engine step: its round records, and what `StepCounts` and `StepTimes` say of it as a whole."""

    number: int
    rounds: list[Round]
    decoding: list[Round]  # those of `rounds` that are not a prefill
    verify: Interval
    draft: Interval | None
    remote: RemoteDraft | None
    length: int
    prefill_tokens: int
    waiting: int
    unsynced: frozenset[str]
    width: int = 0
    skips_drafter: bool = False
    passes: int = 0
    prospects: LookupProspects | None = None
    catches_up: bool = False


def join(counts: StepCounts, times: StepTimes) -> Step:
    """Put the two reports of one step together."""
    rounds = _rounds(counts, times)
    return Step(
        number=counts.step,
        rounds=rounds,
        decoding=[record for record in rounds if not record.prefill],
        verify=times.verify,
        draft=times.draft,
        remote=times.remote,
        length=counts.length,
        prefill_tokens=counts.prefill_tokens,
        waiting=counts.waiting,
        unsynced=counts.unsynced,
        width=counts.length if counts.width is None else counts.width,
        skips_drafter=counts.skips_drafter,
        passes=counts.length if times.passes is None else times.passes,
        prospects=times.prospects,
        catches_up=counts.catches_up,
    )


def _rounds(counts: StepCounts, times: StepTimes) -> list[Round]:
    """Return a record for each request that committed a token in the step, or that has no output yet."""
    batch: list[tuple[str, bool, int, int, int, str, bool, bool | None]] = []
    columns = (
        counts.requests,
        counts.proposed,
        counts.sampled,
        counts.had,
        counts.has,
        counts.adapters or repeat(NO_ADAPTER),
        times.copied or repeat(0),
        times.first_drafts or repeat(None),
    )
    for request, proposed, sampled, had, has, adapter, copied, first_draft in zip(*columns, strict=False):
        prefill = had == 0
        committed = has - had if sampled else 0
        if committed:
            accepted = sampled - 1  # the last token sampled is the target's own
            if first_draft is None:
                first_draft = min(accepted, 1) if proposed else _NO_FIRST_DRAFT
            is_right = None if first_draft == _NO_FIRST_DRAFT else first_draft == 1
            batch.append(
                (
                    request,
                    prefill,
                    proposed,
                    accepted,
                    committed,
                    adapter,
                    bool(copied and proposed),
                    is_right,
                )
            )
        elif prefill:
            batch.append((request, prefill, 0, 0, 0, adapter, False, None))

    batch_size = len(batch)
    # This runs for each request of each step, and a Struct takes positional arguments faster than keywords.
    return [
        Round(
            request,
            prefill,
            proposed,
            accepted,
            committed,
            batch_size,
            times.verify,
            times.draft,
            times.remote,
            times.proposals.get(request, ()),
            adapter,
            copied,
            is_right,
        )
        for request, prefill, proposed, accepted, committed, adapter, copied, is_right in batch
    ]


class Totals(msgspec.Struct):
    """A replica's running counts over every round, whatever the trace sampling."""

    rounds: int = 0  # decoding rounds only
    proposed: int = 0
    accepted: int = 0
    committed: int = 0
    rounds_without_drafter: int = 0  # the remote drafter was late or away
    drafter_timeouts: int = 0  # counts steps rather than rounds, so `add` leaves it to the caller
    overlap_hits: int = 0
    overlap_misses: int = 0
    # The lookup's share of `rounds`, `proposed` and `accepted`.
    lookup_rounds: int = 0
    lookup_proposed: int = 0
    lookup_accepted: int = 0
    # The drafter's first drafts, whether or not they were verified, and those that were right.
    first_drafts: int = 0
    right_first_drafts: int = 0

    def add(self, record: Round) -> None:
        """Count one round record."""
        if not record.prefill:
            self.rounds += 1
        self.proposed += record.proposed
        self.accepted += record.accepted
        self.committed += record.committed
        if record.copied:
            self.lookup_rounds += 1
            self.lookup_proposed += record.proposed
            self.lookup_accepted += record.accepted
        if record.first_draft_right is not None:
            self.first_drafts += 1
        if record.first_draft_right:
            self.right_first_drafts += 1

        remote = record.remote
        if remote is None:
            return
        if remote.outcome != "answered":
            if not record.prefill:
                self.rounds_without_drafter += 1
        elif record.request in remote.hits:
            if remote.hits[record.request]:
                self.overlap_hits += 1
            else:
                self.overlap_misses += 1
