"""How an ended request went: its totals, its times, and whether it met the SLO.

The totals go on the request's span whatever becomes of its rounds, so a summary never depends on which kept
theirs.
"""

from dataclasses import dataclass
from itertools import takewhile

from foredraft.cluster.config import Slo
from foredraft.telemetry.positions import count_by_position
from foredraft.telemetry.records import Interval, Round
from foredraft.telemetry.tracing.gathered import CANCELLED, Choice, RequestTrace
from foredraft.telemetry.tracing.span import Attributes
from foredraft.telemetry.tracing.sums import FEWEST_ROUNDS_TO_JUDGE, RoundSums, combine, sum_rounds
from foredraft.telemetry.verdicts import SloVerdict

_LOW_SHARE = 0.6  # of the usual accepted drafts a round, under which a request's are unusually low
_FEWEST_USUAL_ROUNDS = 100
_USUAL_DECAY = 0.995  # for each request, so the usual is that of about the last 200


@dataclass(frozen=True, slots=True)
class SequenceRecords:
    """The records of one choice that its spans show."""

    choice: Choice
    chunks: list[Round]  # of its prefill; never empty
    rounds: list[Round]  # the first rounds, which could each have a span
    later: list[RoundSums]
    sums: RoundSums  # over both of those

    @property
    def prefill(self) -> Interval:
        return Interval(self.chunks[0].verify.start, self.chunks[-1].verify.end)


@dataclass(frozen=True, slots=True)
class RequestOutcome:
    """An ended request, summed up."""

    sequences: dict[int, SequenceRecords]  # those that the engine began, by the index of their choice
    sums: RoundSums
    verdict: SloVerdict | None  # None if the request says nothing of the SLO
    ttft_ns: int | None
    usual_accepted_length: float | None  # on this replica, before this request

    @property
    def has_low_acceptance(self) -> bool:
        """Whether far fewer of its drafts were accepted than of other requests'."""
        rounds = self.sums.timely_rounds
        if self.usual_accepted_length is None or rounds < FEWEST_ROUNDS_TO_JUDGE or not self.sums.proposed:
            return False
        return self.sums.timely_accepted / rounds < _LOW_SHARE * (self.usual_accepted_length - 1)


class UsualAcceptance:
    """The mean accepted length of a replica's recent requests, over the rounds that had their drafter."""

    def __init__(self) -> None:
        self._rounds = 0.0
        self._accepted = 0.0

    @property
    def length(self) -> float | None:
        """None until it has seen enough rounds."""
        return 1 + self._accepted / self._rounds if self._rounds >= _FEWEST_USUAL_ROUNDS else None

    def add(self, request: RoundSums) -> None:
        if request.timely_rounds:
            self._rounds = _USUAL_DECAY * self._rounds + request.timely_rounds
            self._accepted = _USUAL_DECAY * self._accepted + request.timely_accepted


def sum_up(trace: RequestTrace, slo: Slo | None = None, usual_length: float | None = None) -> RequestOutcome:
    """Return the outcome of an ended request. Without an SLO, it has no verdict."""
    sequences: dict[int, SequenceRecords] = {}
    for index, choice in enumerate(trace.choices.values()):
        # An unstreamed reply that fails has delivered nothing, and its rounds are all that tell why.
        sequence = _sequence(choice, keeps_undelivered=bool(trace.error) and not choice.finish_reason)
        if sequence is not None:
            sequences[index] = sequence
    sums = combine([sequence.sums for sequence in sequences.values()])
    ttft_ns = _ttft_ns(trace, list(sequences.values()))
    verdict = None if slo is None else _verdict(trace, slo, ttft_ns)
    return RequestOutcome(sequences, sums, verdict, ttft_ns, usual_length)


def total_attributes(trace: RequestTrace, outcome: RequestOutcome) -> Attributes:
    """Return the outcome as attributes of the request's span. Most of those that are 0 are left out."""
    sums = outcome.sums
    received_ns = trace.context.received_ns
    prefills = [sequence.prefill for sequence in outcome.sequences.values()]
    prefill_times = [prefill.end - prefill.start for prefill in prefills]
    queue_end = min([prefill.start for prefill in prefills], default=trace.ended_ns)
    proposed_by_position, accepted_by_position = count_by_position(sums.outcomes)
    optional: Attributes = {
        "foredraft.total.proposed": sums.proposed,
        "foredraft.total.accepted": sums.accepted,
        "foredraft.total.proposed_by_position": proposed_by_position,
        "foredraft.total.accepted_by_position": accepted_by_position,
        "foredraft.total.late_rounds": sums.late_rounds,
        "foredraft.total.late_accepted": sums.late_accepted,
        "foredraft.total.gateway_ns": max(trace.taken_ns - received_ns, 0),
        "foredraft.total.queue_ns": max(queue_end - received_ns, 0),
        "foredraft.total.prefill_ns": sum(prefill_times),
        "foredraft.total.round_ns": sums.round_ns,
        "foredraft.total.draft_ns": sums.draft_ns,
        "foredraft.total.transfer_ns": sums.transfer_ns,
        "foredraft.total.verify_ns": sums.verify_ns,
        "foredraft.total.drafter_wait_ns": sums.drafter_wait_ns,
        "foredraft.longest_prefill_ns": max(prefill_times) if len(prefills) > 1 else 0,
        "foredraft.mean_batch_size": sums.mean_batch_size,
        "foredraft.usual_accepted_length": round(outcome.usual_accepted_length or 0, 3),
        "foredraft.slo": outcome.verdict.value if outcome.verdict else "",
    }
    attributes: Attributes = {"foredraft.total.rounds": sums.rounds}
    attributes |= {key: value for key, value in optional.items() if value}
    if outcome.ttft_ns is not None:
        attributes["foredraft.ttft_ns"] = outcome.ttft_ns
    failover = trace.context.failover
    if failover is not None:
        attributes["foredraft.attempt"] = failover.attempt
        attributes["foredraft.total.failover_ns"] = failover.lost_ns
    return attributes


def _sequence(choice: Choice, keeps_undelivered: bool) -> SequenceRecords | None:
    """Return a choice's records up to its last delivered token, or None if the engine never began it."""
    chunks = list(takewhile(lambda record: record.prefill, choice.rounds))
    if not chunks:
        return None
    rounds = choice.rounds[len(chunks) :]
    later = choice.overflow.parts() if choice.overflow else []
    if not keeps_undelivered:
        surplus = choice.committed - choice.delivered
        while later and later[-1].committed <= surplus:
            surplus -= later.pop().committed
        while not later and rounds and rounds[-1].committed <= surplus:
            surplus -= rounds.pop().committed
    sums = combine([sum_rounds(rounds, chunks[-1]), *later])
    return SequenceRecords(choice, chunks, rounds, later, sums)


def _ttft_ns(trace: RequestTrace, sequences: list[SequenceRecords]) -> int | None:
    failover = trace.context.failover
    if failover is not None and failover.ttft_ns is not None:
        return failover.ttft_ns
    first_tokens = [sequence.prefill.end for sequence in sequences if sequence.chunks[-1].committed]
    return max(min(first_tokens) - trace.context.received_ns, 0) if first_tokens else None


def _verdict(trace: RequestTrace, slo: Slo, ttft_ns: int | None) -> SloVerdict | None:
    """Judge a request as its client saw it. One that was cancelled is judged on its time until then."""
    if trace.has_failed:
        # An attempt that is lost is judged by what follows it: the next attempt, or the gateway's refusal.
        return None if trace.is_lost else SloVerdict.FAILED
    seconds = (trace.ended_ns - trace.context.received_ns) / 1e9
    if ttft_ns is None:
        has_waited_too_long = trace.error == CANCELLED and not slo.meets_ttft(seconds)
        return SloVerdict.MISSED_TTFT if has_waited_too_long else None

    choices = trace.choices.values()
    tokens = sum([choice.committed if trace.error else choice.delivered for choice in choices])
    ttft = ttft_ns / 1e9
    meets_tpot = slo.meets_tpot(seconds - ttft, tokens // max(len(choices), 1))
    if slo.meets_ttft(ttft):
        return SloVerdict.MET if meets_tpot else SloVerdict.MISSED_TPOT
    return SloVerdict.MISSED_TTFT if meets_tpot else SloVerdict.MISSED_BOTH
