"""Where the time went and what was accepted, over any number of spans in any order."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from foredraft.telemetry.analysis.reading import StoredSpan

PHASES = ("queue", "prefill", "draft", "transfer", "verify", "other")
_LONGEST_PROPOSAL = 256


class _Request(msgspec.Struct, gc=False):
    trace_id: str = ""
    replica: str = ""
    start: int = 0
    nanoseconds: int = 0
    prefill_start: int = 0
    prefill: int = 0
    rounds: int = 0
    accepted: int = 0
    tokens: int = 0
    error: str | None = None

    @property
    def queue(self) -> int:
        return max(self.prefill_start - self.start, 0) if self.prefill_start else self.nanoseconds


def per_position(rounds: Mapping[tuple[int, int], int]) -> list[float]:
    """From rounds by (proposed, accepted): of those that proposed each position, the share accepted."""
    longest = min(max((proposed for proposed, _ in rounds), default=0), _LONGEST_PROPOSAL)
    return [
        sum(count for (proposed, accepted), count in rounds.items() if min(proposed, accepted) >= position)
        / sum(count for (proposed, _), count in rounds.items() if proposed >= position)
        for position in range(1, longest + 1)
    ]


def summarise(batches: Iterable[tuple[str, list[StoredSpan]]], slowest: int) -> dict[str, Any]:
    """It keeps a few numbers for each request, and nothing for a round."""
    requests = defaultdict[str, _Request](_Request)
    times, rounds = (
        defaultdict[str, Counter[str]](Counter),
        defaultdict[str, Counter[tuple[int, int]]](Counter),
    )
    for replica, spans in batches:
        spent, counts = times[replica], rounds[replica]
        for span in spans:
            match span.name:
                case "foredraft.verify":
                    spent["verify"] += span.nanoseconds
                case "foredraft.draft":
                    transfer = min(span.count("foredraft.transfer_ns"), span.nanoseconds)
                    spent["transfer"] += transfer
                    spent["draft"] += span.nanoseconds - transfer
                case "foredraft.round":
                    request, accepted = requests[span.parent_span_id], span.count("foredraft.accepted")
                    request.rounds, request.accepted = request.rounds + 1, request.accepted + accepted
                    counts[span.count("foredraft.proposed"), accepted] += 1
                    spent["rounds"] += span.nanoseconds
                case "foredraft.prefill":
                    request = requests[span.parent_span_id]
                    request.prefill_start = min(request.prefill_start or span.start, span.start)
                    request.prefill = max(request.prefill, span.nanoseconds)
                    spent["prefill"] += span.nanoseconds
                case "foredraft.request":
                    request = requests[span.span_id]
                    request.trace_id, request.replica, request.error = (
                        span.trace_id,
                        replica,
                        span.get("error.type"),
                    )
                    request.start, request.nanoseconds = span.start, span.nanoseconds
                    request.tokens = span.count("gen_ai.usage.output_tokens")
    whole = [request for request in requests.values() if request.trace_id]
    for request in whole:
        times[request.replica].update(queue=request.queue, requests=1)
    everywhere = sum(rounds.values(), Counter[tuple[int, int]]())
    return {
        "requests": len(whole),
        **_acceptance(everywhere),
        "replicas": [
            {
                "replica": name,
                "requests": spent["requests"],
                **_acceptance(rounds[name]),
                "seconds": _split(spent),
            }
            for name, spent in sorted(times.items())
            if spent
        ],
        "slowest": [_row(each) for each in heapq.nlargest(slowest, whole, key=lambda each: each.nanoseconds)],
    }


def _acceptance(rounds: Counter[tuple[int, int]]) -> dict[str, Any]:
    accepted = sum(accepted * count for (_, accepted), count in rounds.items())
    length = 1 + accepted / max(rounds.total(), 1)
    return {"rounds": rounds.total(), "mean_accepted_length": length, "per_position": per_position(rounds)}


def _split(spent: Counter[str]) -> dict[str, float]:
    spent["other"] = max(spent["rounds"] - spent["draft"] - spent["transfer"] - spent["verify"], 0)
    return {phase: spent[phase] / 1e9 for phase in PHASES}


def _row(request: _Request) -> dict[str, Any]:
    return {
        "trace_id": request.trace_id,
        "replica": request.replica,
        "seconds": request.nanoseconds / 1e9,
        "queue_seconds": request.queue / 1e9,
        "prefill_seconds": request.prefill / 1e9,
        "tokens": request.tokens,
        "mean_accepted_length": 1 + request.accepted / max(request.rounds, 1),
        "error": request.error,
    }
