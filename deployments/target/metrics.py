"""A target's Prometheus metrics. They count every round, whatever the trace sampling.

Times are observed as they happen. Counters and gauges are set from the target's status every few seconds, so
that a round pays for none of them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prometheus_client import REGISTRY, CollectorRegistry, Metric
from pydantic import BaseModel

from foredraft.cluster.status import EngineStatus, SamplingStatus
from foredraft.deployments.target import instruments
from foredraft.telemetry.records import Step

_VLLM_PREFIXES = ("vllm:", "http_")  # of what vLLM keeps in the process's own registry
_NANOSECONDS_PER_SECOND = 1e9
# Five buckets a decade, from 0.1 ms to 63 s.
_BUCKET_SECONDS = [
    round(mantissa * 10.0**power, 5) for power in range(-4, 2) for mantissa in (1, 1.6, 2.5, 4, 6.3)
]


class _CounterSpec(NamedTuple):
    status_field: str
    name: str
    description: str


# Every name is exported with the prefix `foredraft_`.
_COUNTERS = [
    _CounterSpec("committed", "committed_tokens", "Output tokens."),
    _CounterSpec("rounds", "rounds", "Decoding rounds, one for each request in a step."),
    _CounterSpec("proposed", "proposed_tokens", "Drafts that were verified."),
    _CounterSpec("accepted", "accepted_tokens", "Drafts that were accepted."),
    _CounterSpec("lookup_rounds", "lookup_rounds", "Rounds whose proposal was copied from the context."),
    _CounterSpec("lookup_proposed", "lookup_proposed_tokens", "The drafts of those rounds."),
    _CounterSpec("lookup_accepted", "lookup_accepted_tokens", "Those of them that were accepted."),
    _CounterSpec("first_drafts", "first_drafts", "The drafter's first drafts, verified or not."),
    _CounterSpec("right_first_drafts", "right_first_drafts", "Those of them that were the target's token."),
    _CounterSpec("drafter_timeouts", "drafter_timeouts", "Steps whose drafts missed their deadline."),
    _CounterSpec(
        "rounds_without_drafter",
        "rounds_without_drafter",
        "Rounds in which the remote drafter was late or away.",
    ),
    _CounterSpec(
        "overlap_hits", "overlap_hits", "Proposals that were drafted while the target verified the last."
    ),
    _CounterSpec(
        "overlap_misses",
        "overlap_misses",
        "Proposals that had to be drafted in turn, although overlap is on.",
    ),
    _CounterSpec(
        "dropped_spans",
        "dropped_spans",
        "Spans that a full disk, an unreachable collector or a backlog cost.",
    ),
]
# Only a target that learns has these, with the prefix `foredraft_learning_`.
_SAMPLING_COUNTERS = {
    "sampled_tokens": "Tokens whose features were sampled.",
    "dropped_requests": "Sampled requests that the trainer could not take.",
}
_GAUGES = {
    "proposal_length": "At the latest batch size.",
    "mean_accepted_length": "Tokens a round since the last report, the target's own included.",
    "speedup": "Of the latest rounds over plain steps, or 0 while none has been timed at their batch size.",
    "acceptance_rate": "Accepted over proposed since the last report.",
    "demand_tokens_per_second": "What requests ask of this replica.",
    "capacity_tokens_per_second": "What it could commit within the SLO.",
    "drafter_broken": "1 while next to no drafts are accepted.",
    "drafter_connected": "1 while a disaggregated target has a drafter that answers.",
    "drafter_version": "The version that it drafts with, if the application learns.",
    "target_stalled": "1 while the engine has work and takes no step.",
}
_HISTOGRAMS = {
    "ttft": "From the gateway to a request's first token.",
    "tpot": "A request's time after its first token, over its tokens after the first.",
    "draft": "A step's drafting, transfer included.",
    "verify": "A decoding step's forward pass and sampling.",
}


class _ExportedCapacity(BaseModel):
    tokens_per_second: float | None


class _ExportedStatus(BaseModel):
    """The fields of a status that become metrics. A mapping that is given to `report` needs only these."""

    committed: float = 0
    rounds: float = 0
    proposed: float = 0
    accepted: float = 0
    lookup_rounds: float = 0
    lookup_proposed: float = 0
    lookup_accepted: float = 0
    first_drafts: float = 0
    right_first_drafts: float = 0
    drafter_timeouts: float = 0
    rounds_without_drafter: float = 0
    overlap_hits: float = 0
    overlap_misses: float = 0
    dropped_spans: float = 0
    proposal_length: float | None = None
    speedup: float | None = None
    demand_tokens_per_second: float | None = None
    capacity: _ExportedCapacity = _ExportedCapacity(tokens_per_second=None)
    alarm: object = None
    stalled: bool = False
    learning: SamplingStatus | None = None


class TargetMetrics:
    """The metrics of one Target replica. It is an `Observer` of the engine's steps and of replies."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._counters = {
            spec.status_field: instruments.Counter(f"foredraft_{spec.name}", spec.description, self._registry)
            for spec in _COUNTERS
        }
        self._sampling_counters: dict[str, instruments.Counter] = {}
        self._gauges = {
            name: instruments.Gauge(f"foredraft_{name}", text, self._registry)
            for name, text in _GAUGES.items()
        }
        self._histograms = {
            name: instruments.Histogram(f"foredraft_{name}_seconds", text, self._registry, _BUCKET_SECONDS)
            for name, text in _HISTOGRAMS.items()
        }
        self._proposed_by_position = instruments.Counter(
            "foredraft_position_proposed", "Drafts proposed at each position.", self._registry, "position"
        )
        self._accepted_by_position = instruments.Counter(
            "foredraft_position_accepted", "Drafts accepted at each position.", self._registry, "position"
        )
        # How many rounds have had each outcome, (proposed, accepted).
        self._outcomes: Counter[tuple[int, int]] = Counter()
        self._reported_outcomes: Counter[tuple[int, int]] = Counter()
        self._reported = _ExportedStatus()

    def families(self) -> Iterator[Metric]:
        """Yield these metrics and vLLM's, as they are now."""
        yield from self._registry.collect()
        yield from (family for family in REGISTRY.collect() if family.name.startswith(_VLLM_PREFIXES))

    def on_step(self, step: Step) -> None:
        """Count a step's rounds, and observe its times unless a prefill has stretched them."""
        self._outcomes.update([(record.proposed, record.accepted) for record in step.decoding])
        if step.prefill_tokens:
            return
        self._histograms["verify"].observe((step.verify.end - step.verify.start) / _NANOSECONDS_PER_SECOND)
        if step.draft:
            self._histograms["draft"].observe((step.draft.end - step.draft.start) / _NANOSECONDS_PER_SECOND)

    def on_reply(
        self, ttft: float, decoding: float, tokens: int, sequences: int, prefill_tokens: int = 0
    ) -> None:
        """Observe a reply's time to its first token, and its time for each later token of a sequence."""
        self._histograms["ttft"].observe(ttft)
        later_tokens = tokens - sequences
        if later_tokens > 0:
            self._histograms["tpot"].observe(decoding * sequences / later_tokens)

    def report(self, status: EngineStatus | Mapping[str, object], drafter_connected: bool | None) -> None:
        """Bring the counters and gauges up to a status. `drafter_connected` is None unless disaggregated."""
        current = _ExportedStatus.model_validate(status, from_attributes=True)
        previous = self._reported
        self._reported = current
        for field, counter in self._counters.items():
            counter.add(getattr(current, field) - getattr(previous, field))
        self._report_positions()
        if current.learning is not None:
            self._report_sampling(current.learning, previous.learning)

        rounds = current.rounds - previous.rounds
        proposed = current.proposed - previous.proposed
        accepted = current.accepted - previous.accepted
        if rounds:
            self._set_gauge("mean_accepted_length", 1 + accepted / rounds)
        if proposed:
            self._set_gauge("acceptance_rate", accepted / proposed)
        self._set_gauge("proposal_length", current.proposal_length)
        self._set_gauge("speedup", current.speedup or 0)
        self._set_gauge("demand_tokens_per_second", current.demand_tokens_per_second)
        self._set_gauge("capacity_tokens_per_second", current.capacity.tokens_per_second)
        self._set_gauge("drafter_broken", bool(current.alarm))
        self._set_gauge("drafter_connected", drafter_connected)
        self._set_gauge("target_stalled", current.stalled)

    def _report_sampling(self, current: SamplingStatus, previous: SamplingStatus | None) -> None:
        self._set_gauge("drafter_version", current.version)
        for field, text in _SAMPLING_COUNTERS.items():
            if field not in self._sampling_counters:
                name = f"foredraft_learning_{field}"
                self._sampling_counters[field] = instruments.Counter(name, text, self._registry)
            self._sampling_counters[field].add(getattr(current, field) - getattr(previous, field, 0))

    def _set_gauge(self, name: str, value: float | None) -> None:
        if value is not None:
            self._gauges[name].set(float(value))

    def _report_positions(self) -> None:
        """Count the rounds since the last report that proposed, and that accepted, each position."""
        outcomes = Counter(dict(self._outcomes))  # copied in one step, since another thread adds to it
        new_outcomes = outcomes - self._reported_outcomes
        self._reported_outcomes = outcomes
        longest = max((proposed for proposed, _ in new_outcomes), default=0)
        for position in range(1, longest + 1):
            proposed_here = 0
            accepted_here = 0
            for (proposed, accepted), rounds in new_outcomes.items():
                if proposed >= position:
                    proposed_here += rounds
                if accepted >= position:
                    accepted_here += rounds
            self._proposed_by_position.add(proposed_here, str(position))
            self._accepted_by_position.add(accepted_here, str(position))
