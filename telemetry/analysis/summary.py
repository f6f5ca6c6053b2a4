"""Where the time went and what was accepted, over any number of requests."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import TypedDict

from foredraft.telemetry.analysis.causes import LikelyCause, likeliest_cause
from foredraft.telemetry.analysis.groups import GroupSummary, RequestTally, value_of
from foredraft.telemetry.analysis.requests import RequestRecord, read_requests
from foredraft.telemetry.analysis.stored import Batch
from foredraft.telemetry.positions import count_by_position

PHASES = ("queue", "prefill", "draft", "transfer", "verify", "other")


class ReplicaSummary(TypedDict):
    """The requests of one replica."""

    replica: str
    requests: int
    rounds: int
    mean_accepted_length: float
    per_position: list[float]
    seconds: dict[str, float]  # for each of `PHASES`, summed over the requests


class RequestSummary(TypedDict):
    """One request."""

    trace_id: str
    replica: str
    seconds: float
    queue_seconds: float
    prefill_seconds: float
    tokens: int
    mean_accepted_length: float
    error: str | None
    ended: float  # in seconds since the Unix epoch
    response_id: str
    model: str
    status: int  # HTTP's, or 0 if the reply never began
    unanswered: int  # if no target answered it, how many such requests it stands for
    attempt: int  # above 1 if it had lost a target
    tags: dict[str, str]
    ttft_seconds: float | None
    slo: str  # a `SloVerdict`, or empty
    cause: LikelyCause


class Summary(TypedDict):
    """All the requests in some trace files."""

    requests: int  # that reached a target, once for each target
    rounds: int
    mean_accepted_length: float
    per_position: list[float]
    replicas: list[ReplicaSummary]
    slowest: list[RequestSummary]
    unanswered: int  # refused by a gateway, or given up there
    short_of_tags: int  # of all those, the requests that had more tags than their spans kept
    slo_attainment: float | None
    by: str | None
    groups: list[GroupSummary]  # for each value of `by`, from the lowest mean accepted length up


def summarise(batches: Iterable[Batch], slowest: int) -> Summary:
    """Summarise the batches that `TraceFiles.spans` yields, and list the `slowest` requests."""
    return summarise_requests(read_requests(batches), slowest)


def summarise_requests(requests: Iterable[RequestRecord], slowest: int, by: str | None = None) -> Summary:
    """Summarise requests, list the `slowest`, and group them `by` a key. It keeps a few numbers of each."""
    overall = RequestTally()
    unanswered = 0
    short_of_tags = 0
    replicas: defaultdict[str, RequestTally] = defaultdict(RequestTally)
    phases: defaultdict[str, Counter[str]] = defaultdict(Counter)  # each replica's nanoseconds
    groups: defaultdict[str | None, RequestTally] = defaultdict(RequestTally)
    longest: list[tuple[int, int, RequestRecord]] = []  # a heap
    for index, request in enumerate(requests):
        overall.add(request)
        unanswered += request.unanswered
        if request.dropped_tags:
            short_of_tags += request.unanswered or 1
        if not request.unanswered:
            replicas[request.replica].add(request)
            phases[request.replica].update(_phases_of(request))
        if by is not None:
            groups[value_of(request, by)].add(request)
        heapq.heappush(longest, (request.duration_ns, -index, request))
        if len(longest) > slowest:
            heapq.heappop(longest)

    usual = overall.mean_accepted_length
    return Summary(
        requests=overall.requests - unanswered,
        rounds=overall.rounds,
        mean_accepted_length=usual,
        per_position=overall.per_position,
        replicas=[_summarise_replica(name, replicas[name], phases[name]) for name in sorted(replicas)],
        slowest=[summarise_request(request, usual) for _, _, request in sorted(longest, reverse=True)],
        unanswered=unanswered,
        short_of_tags=short_of_tags,
        slo_attainment=overall.slo_attainment,
        by=by,
        groups=sorted([tally.summary(value) for value, tally in groups.items()], key=_worst_first),
    )


def summarise_request(request: RequestRecord, usual_accepted_length: float = 0) -> RequestSummary:
    """Return what is listed of one request."""
    return RequestSummary(
        trace_id=request.trace_id,
        replica=request.replica,
        seconds=request.duration_ns / 1e9,
        queue_seconds=request.queue_ns / 1e9,
        prefill_seconds=request.longest_prefill_ns / 1e9,
        tokens=request.tokens,
        mean_accepted_length=request.mean_accepted_length,
        error=request.error or None,
        ended=request.end_ns / 1e9,
        response_id=request.response_id,
        model=request.model,
        status=request.status,
        unanswered=request.unanswered,
        attempt=request.attempt,
        tags=request.tags,
        ttft_seconds=None if request.ttft_ns is None else request.ttft_ns / 1e9,
        slo=request.verdict,
        cause=likeliest_cause(request, usual_accepted_length),
    )


def per_position(rounds: Mapping[tuple[int, int], int]) -> list[float]:
    """Return, for each position, the share that accepted it of the rounds that proposed it.

    `rounds` counts rounds by (proposed, accepted).
    """
    proposing, accepting = count_by_position(rounds)
    return [accepted / proposed for accepted, proposed in zip(accepting, proposing, strict=True)]


def _phases_of(request: RequestRecord) -> dict[str, int]:
    return {
        "queue": request.queue_ns,
        "prefill": request.prefill_ns,
        "draft": request.draft_ns,
        "transfer": request.transfer_ns,
        "verify": request.verify_ns,
        "other": request.round_ns - request.draft_ns - request.transfer_ns - request.verify_ns,
    }


def _summarise_replica(name: str, tally: RequestTally, nanoseconds: Counter[str]) -> ReplicaSummary:
    return ReplicaSummary(
        replica=name,
        requests=tally.requests,
        rounds=tally.rounds,
        mean_accepted_length=tally.mean_accepted_length,
        per_position=tally.per_position,
        seconds={phase: max(nanoseconds[phase], 0) / 1e9 for phase in PHASES},
    )


def _worst_first(group: GroupSummary) -> tuple[bool, float, str]:
    length = group["mean_accepted_length"]
    return length is None, length or 0, group["value"] or ""
