"""Name the likeliest cause of a request's slowness.

Each cause is given the seconds that it seems to have cost, and the dearest is named. If the request missed
one objective of the SLO, only the causes that bear on that one are weighed. If none accounts for a fifth of
the time in question, the request was simply long, or its target's steps were slow, and that is `decoding`.
"""

from typing import TypedDict

from foredraft.telemetry.analysis.requests import RequestRecord
from foredraft.telemetry.tracing.sums import FEWEST_ROUNDS_TO_JUDGE
from foredraft.telemetry.verdicts import SloVerdict

_LEAST_SHARE = 0.2
_CLIENT_ERRORS = range(400, 500)
_GOOD_ACCEPTANCE_RATE = 0.8  # from which short rounds are due to short proposals
_POOR_ACCEPTANCE_RATE = 0.25  # under which the time spent on drafting is mostly wasted, whatever is usual


class LikelyCause(TypedDict):
    """Why a request took as long as it did."""

    name: str  # queueing, prefill, low acceptance, late drafter, failover, decoding or refusal
    seconds: float  # that it seems to have cost
    evidence: str


def likeliest_cause(request: RequestRecord, usual_accepted_length: float = 0) -> LikelyCause:
    """Return the cause. `usual_accepted_length` is for a request whose span does not say what was usual."""
    usual = request.usual_accepted_length or usual_accepted_length
    before_first_token = [_queueing(request), _prefill(request)]
    after_it = [_low_acceptance(request, usual), _late_drafter(request, usual)]
    if request.unanswered and request.attempt == 1 and request.status in _CLIENT_ERRORS:
        return _cause("refusal", request.duration_ns, f"the gateway refused it with {request.status}")
    if request.verdict == SloVerdict.MISSED_TTFT and _was_continued(request):
        return _dearest(before_first_token)
    if request.verdict == SloVerdict.MISSED_TTFT or not request.rounds:
        return _dearest([*before_first_token, _failover(request)])
    if request.verdict == SloVerdict.MISSED_TPOT:
        cause = _dearest([*after_it, _failover(request)])
        period_ns = request.decoding_ns
    else:
        cause = _dearest([*before_first_token, *after_it, _failover(request)])
        period_ns = request.duration_ns
    return cause if cause["seconds"] > _LEAST_SHARE * period_ns / 1e9 else _decoding(request)


def _was_continued(request: RequestRecord) -> bool:
    """Return whether its first token came from an earlier target."""
    return request.attempt > 1 and request.ttft_ns is not None and request.ttft_ns < request.gateway_ns


def _dearest(causes: list[LikelyCause]) -> LikelyCause:
    return max(causes, key=lambda cause: cause["seconds"])


def _cause(name: str, nanoseconds: float, evidence: str) -> LikelyCause:
    return LikelyCause(name=name, seconds=round(nanoseconds) / 1e9, evidence=evidence)


def _queueing(request: RequestRecord) -> LikelyCause:
    in_target_ns = max(request.queue_ns - request.gateway_ns, 0)
    if _was_continued(request):
        ttft_ns = request.ttft_ns or 0
        return _cause(
            "queueing", ttft_ns, f"its first token took {_time(ttft_ns)}, on a target that was lost"
        )
    if request.attempt > 1:  # the time before this target had it is the failover's
        return _cause("queueing", in_target_ns, f"it waited {_time(in_target_ns)} in its last target")
    if request.unanswered:
        return _cause("queueing", request.queue_ns, f"no target answered it in {_time(request.queue_ns)}")
    evidence = f"it waited {_time(request.queue_ns)} before its prefill"
    if request.gateway_ns:
        evidence += f": {_time(request.gateway_ns)} to reach its target, and {_time(in_target_ns)} there"
    return _cause("queueing", request.queue_ns, evidence)


def _prefill(request: RequestRecord) -> LikelyCause:
    prefill_ns = request.longest_prefill_ns if request.attempt == 1 else 0
    return _cause(
        "prefill", prefill_ns, f"its {request.prompt_tokens:,} prompt tokens took {_time(prefill_ns)}"
    )


def _failover(request: RequestRecord) -> LikelyCause:
    if request.attempt == 1:
        return _cause("failover", 0, "")
    lost = "a target" if request.attempt == 2 else f"{request.attempt - 1} targets"
    if request.unanswered:
        return _cause("failover", request.duration_ns, f"it lost {lost}, and none finished the reply")
    evidence = (
        f"it lost {lost}, which cost {_time(request.failover_ns)}, "
        f"and its prefill on the next took {_time(request.longest_prefill_ns)}"
    )
    return _cause("failover", request.failover_ns + request.longest_prefill_ns, evidence)


def _low_acceptance(request: RequestRecord, usual: float) -> LikelyCause:
    """The rounds that the usual acceptance would have spared it, or else the drafting that it wasted."""
    rounds = request.timely_rounds
    if not rounds or request.accepted >= _GOOD_ACCEPTANCE_RATE * request.proposed:
        return _cause("low acceptance", 0, "")
    length = request.timely_accepted_length
    rate = request.accepted / request.proposed
    evidence = (
        f"{request.accepted:,} of {request.proposed:,} drafts were accepted, for {length:.2f} tokens a round"
    )
    lost_ns = 0.0
    if usual > length:
        evidence += f" where {usual:.2f} is usual"
        decoding_ns = max(request.decoding_ns - request.drafter_wait_ns / request.sequences, 0)
        lost_ns = decoding_ns * rounds / request.rounds * (1 - length / usual)
    if rate < _POOR_ACCEPTANCE_RATE:
        drafting_ns = request.draft_ns + request.transfer_ns - request.drafter_wait_ns
        lost_ns = max(lost_ns, (1 - rate) * drafting_ns / request.sequences)
    return _cause("low acceptance", lost_ns, evidence)


def _late_drafter(request: RequestRecord, usual: float) -> LikelyCause:
    """The wait for a remote drafter, and the rounds that its drafts would have saved, lookups aside."""
    length = request.timely_accepted_length
    if request.timely_rounds < FEWEST_ROUNDS_TO_JUDGE and usual >= 1:
        length = usual
    late_tokens = request.late_rounds + request.late_accepted
    extra_rounds = max(request.late_rounds - late_tokens / length, 0)
    lost_ns = request.drafter_wait_ns + extra_rounds * request.verify_ns / max(request.rounds, 1)
    waited = _time(request.drafter_wait_ns / request.sequences)
    evidence = f"it spent {waited} in the drafter's queue"
    if request.late_rounds:
        evidence = (
            f"the drafter was late or away in {request.late_rounds:,} of {request.rounds:,} rounds, "
            f"and was waited for {waited}"
        )
    return _cause("late drafter", lost_ns / request.sequences, evidence)


def _decoding(request: RequestRecord) -> LikelyCause:
    round_ns = request.decoding_ns * request.sequences / request.rounds
    rounds = "a round" if request.rounds == 1 else f"{request.rounds:,} rounds"
    evidence = (
        f"its {request.tokens:,} tokens took {rounds} of {_time(round_ns)}, "
        f"in a mean batch of {request.batch_size}"
    )
    if not request.proposed:
        evidence += ", with no drafts"
    return _cause("decoding", request.decoding_ns, evidence)


def _time(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e9:.2f} s" if nanoseconds >= 1e9 else f"{nanoseconds / 1e6:.1f} ms"
