"""Add up requests: their acceptance, their speed, and their attainment of the SLO."""

import math
from array import array
from itertools import zip_longest
from typing import TypedDict

from foredraft.telemetry.analysis.requests import RequestRecord
from foredraft.telemetry.tracing.gathered import CANCELLED
from foredraft.telemetry.verdicts import SloVerdict

_TAG_MARK = "tag:"  # before a key, for a tag that has the name of something else


class GroupSummary(TypedDict):
    """The requests that have one value of a key. A figure that none of them bears on is None."""

    value: str | None  # None for the requests that lack the key
    requests: int
    failed: int  # by a fault of the server's or a full queue, attempts on lost targets included
    rounds: int
    acceptance_rate: float | None
    mean_accepted_length: float | None
    per_position: list[float]
    median_ttft_seconds: float | None
    p95_ttft_seconds: float | None
    tokens_per_second: float | None  # of one sequence, after its first token
    slo_attainment: float | None


def value_of(request: RequestRecord, key: str) -> str | None:
    """Return what a request is grouped by: its model, replica, method or version, or else a tag."""
    match key:
        case "model":
            return request.model or None
        case "method":
            return request.method or None
        case "drafter_version" if request.drafter_version is not None:
            return str(request.drafter_version)
        case "replica":
            return None if request.unanswered else request.replica
    return request.tags.get(key.removeprefix(_TAG_MARK))


class RequestTally:
    """The running sums of some requests."""

    def __init__(self) -> None:
        self.requests = 0
        self.rounds = 0
        self._failed = 0
        self._judged = 0
        self._met = 0
        self._proposed = 0
        self._accepted = 0
        self._proposed_by_position: list[int] = []
        self._accepted_by_position: list[int] = []
        self._decoded_tokens = 0.0
        self._decoding_ns = 0
        self._ttfts = array("d")

    def add(self, request: RequestRecord) -> None:
        count = request.unanswered or 1
        self.requests += count
        is_clients_mistake = request.error.startswith("4")  # which earlier releases wrote as an error
        is_lost = request.error not in ("", CANCELLED) and not is_clients_mistake
        if is_lost or request.verdict == SloVerdict.FAILED:
            self._failed += count
        if request.verdict:
            self._judged += count
        if request.verdict == SloVerdict.MET:
            self._met += count
        if request.ttft_ns is not None and not is_lost:
            self._ttfts.append(request.ttft_ns / 1e9)
        if request.rounds:
            self._add_rounds(request)

    @property
    def mean_accepted_length(self) -> float:
        """The tokens of a mean round, the target's own included."""
        return 1 + self._accepted / max(self.rounds, 1)

    @property
    def per_position(self) -> list[float]:
        """For each position, the share that accepted it of the rounds that proposed it."""
        pairs = zip(self._accepted_by_position, self._proposed_by_position, strict=False)
        return [accepted / max(proposed, 1) for accepted, proposed in pairs]

    @property
    def slo_attainment(self) -> float | None:
        return _ratio(self._met, self._judged)

    def summary(self, value: str | None) -> GroupSummary:
        ttfts = sorted(self._ttfts)
        return GroupSummary(
            value=value,
            requests=self.requests,
            failed=self._failed,
            rounds=self.rounds,
            acceptance_rate=_ratio(self._accepted, self._proposed),
            mean_accepted_length=self.mean_accepted_length if self.rounds else None,
            per_position=self.per_position,
            median_ttft_seconds=_quantile(ttfts, 0.5),
            p95_ttft_seconds=_quantile(ttfts, 0.95),
            tokens_per_second=_ratio(self._decoded_tokens, self._decoding_ns / 1e9),
            slo_attainment=self.slo_attainment,
        )

    def _add_rounds(self, request: RequestRecord) -> None:
        self.rounds += request.rounds
        self._proposed += request.proposed
        self._accepted += request.accepted
        self._proposed_by_position = _add_lists(self._proposed_by_position, request.proposed_by_position)
        self._accepted_by_position = _add_lists(self._accepted_by_position, request.accepted_by_position)
        if request.decoded_tokens:
            self._decoded_tokens += request.decoded_tokens
            self._decoding_ns += request.decoding_ns


def _add_lists(first: list[int], second: list[int]) -> list[int]:
    return [one + other for one, other in zip_longest(first, second, fillvalue=0)]


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _quantile(ordered: list[float], share: float) -> float | None:
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None
