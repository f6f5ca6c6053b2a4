"""Sums over consecutive rounds, which stand in for rounds that get no span of their own."""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from foredraft.telemetry.records import Interval, RemoteDraft, Round

FEWEST_ROUNDS_TO_JUDGE = 8  # with fewer, a request's acceptance is mostly chance


class RoundSums(msgspec.Struct, gc=False):
    """What some rounds add up to. Each time is the sum of those that their own spans would have had."""

    start: int = 0  # of the first round
    end: int = 0  # of the last
    outcomes: Counter[tuple[int, int]] = msgspec.field(default_factory=Counter)  # by (proposed, accepted)
    rounds: int = 0
    committed: int = 0  # by the engine, which may be more than the reply has
    batch_sizes: int = 0
    round_ns: int = 0  # includes the three below
    draft_ns: int = 0  # without the transfer
    transfer_ns: int = 0
    verify_ns: int = 0
    late_rounds: int = 0  # a remote drafter missed its deadline, or was away
    late_accepted: int = 0  # the accepted drafts of those rounds, which only a lookup can have made
    drafter_wait_ns: int = 0  # in a remote drafter's queue, or for an answer that never came

    @property
    def proposed(self) -> int:
        return sum([proposed * count for (proposed, _), count in self.outcomes.items()])

    @property
    def accepted(self) -> int:
        return sum([accepted * count for (_, accepted), count in self.outcomes.items()])

    @property
    def timely_rounds(self) -> int:
        """The rounds that had their drafter."""
        return self.rounds - self.late_rounds

    @property
    def timely_accepted(self) -> int:
        """The accepted drafts of those rounds."""
        return self.accepted - self.late_accepted

    @property
    def mean_batch_size(self) -> int:
        return round(self.batch_sizes / max(self.rounds, 1))


def draft_of(record: Round, previous: Round) -> Interval | None:
    """Return when a round's proposal was drafted. That belongs to the round even if nothing came of it."""
    has_drafted = record.proposed or record.first_draft_right is not None or previous.remote
    return previous.next_draft if has_drafted else None


def sum_rounds(records: Sequence[Round], previous: Round) -> RoundSums:
    """Add up some consecutive rounds of one sequence. `previous` is the record before the first.

    This runs for every round of every traced request, so it goes a column at a time, which is faster.
    """
    if not records:
        return RoundSums()
    earlier = [previous, *records[:-1]]
    drafts = list(map(draft_of, records, earlier))
    verifies = [record.verify for record in records]
    starts = [(draft or verify).start for draft, verify in zip(drafts, verifies, strict=True)]
    ends = sum([verify.end for verify in verifies])
    sums = RoundSums(
        start=starts[0],
        end=verifies[-1].end,
        outcomes=Counter([(record.proposed, record.accepted) for record in records]),
        rounds=len(records),
        committed=sum([record.committed for record in records]),
        batch_sizes=sum([record.batch_size for record in records]),
        round_ns=ends - sum(starts),
        verify_ns=ends - sum([verify.start for verify in verifies]),
    )
    _add_drafts(sums, records, drafts, [record.remote for record in earlier])
    return sums


def _add_drafts(
    sums: RoundSums,
    records: Sequence[Round],
    drafts: list[Interval | None],
    remotes: list[RemoteDraft | None],
) -> None:
    for record, draft, remote in zip(records, drafts, remotes, strict=True):
        if draft is None:
            continue
        draft_ns = draft.end - draft.start
        if remote is not None and remote.outcome != "answered":
            sums.late_rounds += 1
            sums.late_accepted += record.accepted
            sums.drafter_wait_ns += draft_ns
        elif remote is not None and remote.drafter:
            transfer_ns = remote.transfer_ns if remote.transfer_ns < draft_ns else draft_ns
            draft_ns -= transfer_ns
            sums.transfer_ns += transfer_ns
            sums.drafter_wait_ns += remote.queue_ns
        sums.draft_ns += draft_ns


def combine(parts: Iterable[RoundSums]) -> RoundSums:
    """Return the sums over all the rounds of these parts."""
    sums = RoundSums()
    for part in parts:
        if not part.rounds:
            continue
        sums.start = min(sums.start, part.start) if sums.rounds else part.start
        sums.end = max(sums.end, part.end)
        sums.outcomes.update(part.outcomes)
        sums.rounds += part.rounds
        sums.committed += part.committed
        sums.batch_sizes += part.batch_sizes
        sums.round_ns += part.round_ns
        sums.draft_ns += part.draft_ns
        sums.transfer_ns += part.transfer_ns
        sums.verify_ns += part.verify_ns
        sums.late_rounds += part.late_rounds
        sums.late_accepted += part.late_accepted
        sums.drafter_wait_ns += part.drafter_wait_ns
    return sums


def regroup(parts: Sequence[RoundSums], most: int) -> list[RoundSums]:
    """Combine neighbouring parts into at most this many, of about equal numbers of rounds."""
    total = sum([part.rounds for part in parts])
    groups: dict[int, list[RoundSums]] = {}
    rounds_before = 0
    for part in parts:
        if part.rounds:
            groups.setdefault(rounds_before * most // total, []).append(part)
            rounds_before += part.rounds
    return [combine(group) for group in groups.values()]
