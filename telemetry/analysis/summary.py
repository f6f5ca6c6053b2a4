"""Where the time went and what was accepted, over any number of spans in any order."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import TypedDict

import msgspec

from foredraft.telemetry.analysis.stored import StoredSpan, StoredValue

PHASES = ("queue", "prefill", "draft", "transfer", "verify", "other")
MAX_POSITIONS = 256  # a file may claim any proposal length, so no more positions than this are reported


class ReplicaSummary(TypedDict):
    """The requests of one replica."""

    replica: str
    requests: int
    rounds: int
    mean_accepted_length: float
    per_position: list[float]
    seconds: dict[str, float]  # for each of `PHASES`, summed over the requests


class RequestSummary(TypedDict):
    """One of the slowest requests."""

    trace_id: str
    replica: str
    seconds: float
    queue_seconds: float
    prefill_seconds: float
    tokens: int
    mean_accepted_length: float
    error: StoredValue


class Summary(TypedDict):
    """All the requests in some trace files."""

    requests: int
    rounds: int
    mean_accepted_length: float
    per_position: list[float]
    replicas: list[ReplicaSummary]
    slowest: list[RequestSummary]


class _Request(msgspec.Struct, gc=False):
    """What the spans so far say of one request."""

    trace_id: str = ""  # empty until the request's own span has been seen
    replica: str = ""
    start_ns: int = 0
    duration_ns: int = 0
    prefill_start_ns: int = 0  # of its earliest choice
    prefill_ns: int = 0  # of its slowest choice
    rounds: int = 0
    accepted: int = 0
    tokens: int = 0
    error: StoredValue = None

    @property
    def queue_ns(self) -> int:
        """The time before its prefill, which is all of its time if it never had one."""
        if not self.prefill_start_ns:
            return self.duration_ns
        return max(self.prefill_start_ns - self.start_ns, 0)


class _Replica(msgspec.Struct):
    """What the spans so far say of one replica."""

    name: str
    is_target: bool = False  # a drafter, or another service in a Collector's file, has no row of its own
    requests: int = 0
    rounds: Counter[tuple[int, int]] = msgspec.field(default_factory=Counter)  # by (proposed, accepted)
    queue_ns: int = 0
    prefill_ns: int = 0
    round_ns: int = 0  # includes the three below
    draft_ns: int = 0
    transfer_ns: int = 0
    verify_ns: int = 0


def summarise(batches: Iterable[tuple[str, list[StoredSpan]]], slowest: int) -> Summary:
    """Summarise the batches that `TraceFiles.spans` yields, and list the `slowest` requests.

    Memory grows only with the number of requests: it keeps a few numbers for each, and nothing for a round.
    """
    replicas: dict[str, _Replica] = {}
    requests: defaultdict[str, _Request] = defaultdict(_Request)  # by the id of the request's span
    for name, spans in batches:
        if name not in replicas:
            replicas[name] = _Replica(name)
        _add_spans(spans, replicas[name], requests)

    whole_requests = [request for request in requests.values() if request.trace_id]
    for request in whole_requests:
        replicas[request.replica].requests += 1
        replicas[request.replica].queue_ns += request.queue_ns

    targets = [replicas[name] for name in sorted(replicas) if replicas[name].is_target]
    all_rounds: Counter[tuple[int, int]] = Counter()
    for target in targets:
        all_rounds.update(target.rounds)
    slowest_requests = heapq.nlargest(slowest, whole_requests, key=lambda request: request.duration_ns)
    return Summary(
        requests=len(whole_requests),
        rounds=all_rounds.total(),
        mean_accepted_length=_mean_accepted_length(all_rounds),
        per_position=per_position(all_rounds),
        replicas=[_summarise_replica(target) for target in targets],
        slowest=[_summarise_request(request) for request in slowest_requests],
    )


def per_position(rounds: Mapping[tuple[int, int], int]) -> list[float]:
    """Return, for each position, the share that accepted it of the rounds that proposed it.

    `rounds` counts rounds by (proposed, accepted).
    """
    longest = max((proposed for proposed, _ in rounds), default=0)
    shares: list[float] = []
    for position in range(1, min(longest, MAX_POSITIONS) + 1):
        proposing = 0
        accepting = 0
        for (proposed, accepted), count in rounds.items():
            if proposed >= position:
                proposing += count
                if accepted >= position:
                    accepting += count
        shares.append(accepting / proposing)
    return shares


def _add_spans(spans: list[StoredSpan], replica: _Replica, requests: defaultdict[str, _Request]) -> None:
    """Add one replica's spans to its totals, and to those of their requests."""
    for span in spans:
        match span.name:
            case "foredraft.verify":
                replica.verify_ns += span.nanoseconds
            case "foredraft.draft":
                transfer_ns = min(span.count("foredraft.transfer_ns"), span.nanoseconds)
                replica.transfer_ns += transfer_ns
                replica.draft_ns += span.nanoseconds - transfer_ns
            case "foredraft.round":
                proposed = span.count("foredraft.proposed")
                accepted = span.count("foredraft.accepted")
                replica.rounds[proposed, accepted] += 1
                replica.round_ns += span.nanoseconds
                request = requests[span.parent_span_id]
                request.rounds += 1
                request.accepted += accepted
            case "foredraft.prefill":
                replica.prefill_ns += span.nanoseconds
                request = requests[span.parent_span_id]
                request.prefill_ns = max(request.prefill_ns, span.nanoseconds)
                if not request.prefill_start_ns or span.start < request.prefill_start_ns:
                    request.prefill_start_ns = span.start
            case "foredraft.request":
                request = requests[span.span_id]
                request.trace_id = span.trace_id
                request.replica = replica.name
                request.start_ns = span.start
                request.duration_ns = span.nanoseconds
                request.tokens = span.count("gen_ai.usage.output_tokens")
                request.error = span.get("error.type")
            case _:
                continue
        replica.is_target = True


def _mean_accepted_length(rounds: Counter[tuple[int, int]]) -> float:
    """Return the tokens of a mean round, the target's own included."""
    accepted = sum(accepted * count for (_, accepted), count in rounds.items())
    return 1 + accepted / max(rounds.total(), 1)


def _summarise_replica(replica: _Replica) -> ReplicaSummary:
    other_ns = replica.round_ns - replica.draft_ns - replica.transfer_ns - replica.verify_ns
    return ReplicaSummary(
        replica=replica.name,
        requests=replica.requests,
        rounds=replica.rounds.total(),
        mean_accepted_length=_mean_accepted_length(replica.rounds),
        per_position=per_position(replica.rounds),
        seconds={
            "queue": replica.queue_ns / 1e9,
            "prefill": replica.prefill_ns / 1e9,
            "draft": replica.draft_ns / 1e9,
            "transfer": replica.transfer_ns / 1e9,
            "verify": replica.verify_ns / 1e9,
            "other": max(other_ns, 0) / 1e9,
        },
    )


def _summarise_request(request: _Request) -> RequestSummary:
    return RequestSummary(
        trace_id=request.trace_id,
        replica=request.replica,
        seconds=request.duration_ns / 1e9,
        queue_seconds=request.queue_ns / 1e9,
        prefill_seconds=request.prefill_ns / 1e9,
        tokens=request.tokens,
        mean_accepted_length=1 + request.accepted / max(request.rounds, 1),
        error=request.error,
    )
