"""A target's Prometheus metrics, through Ray. They count every round, whatever the trace sampling.

Relies on Ray's private `Counter._record`, the only way to export a counter that is still at zero.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from foredraft.telemetry.records import Step

_SECONDS = [round(mantissa * 10.0**power, 5) for power in range(-4, 2) for mantissa in (1, 1.6, 2.5, 4, 6.3)]
# By their keys in a target's status.
_COUNTERS = {
    "committed": ("committed_tokens", "Output tokens."),
    "rounds": ("rounds", "Decoding rounds, one for each request in a step."),
    "proposed": ("proposed_tokens", "Drafts that were verified."),
    "accepted": ("accepted_tokens", "Drafts that were accepted."),
    "drafter_timeouts": ("drafter_timeouts", "Steps whose drafts missed their deadline."),
    "rounds_without_drafter": (
        "rounds_without_drafter",
        "Rounds in which the remote drafter was late or away.",
    ),
    "overlap_hits": ("overlap_hits", "Proposals that were drafted while the target verified the last."),
    "overlap_misses": ("overlap_misses", "Proposals that had to be drafted in turn, although overlap is on."),
    "dropped_spans": ("dropped_spans", "Spans that a full disk or an unreachable collector cost."),
}
_GAUGES = {
    "proposal_length": "At the latest batch size.",
    "mean_accepted_length": "Tokens a round since the last report, the target's own included.",
    "acceptance_rate": "Accepted over proposed since the last report.",
    "demand_tokens_per_second": "What requests ask of this replica.",
    "capacity_tokens_per_second": "What it could commit within the SLO.",
    "drafter_broken": "1 while next to no drafts are accepted.",
    "drafter_connected": "1 while a disaggregated target has a drafter that answers.",
}
_HISTOGRAMS = {
    "ttft": "From the gateway to a request's first token.",
    "tpot": "A request's time after its first token, over its tokens after the first.",
    "draft": "A step's drafting, transfer included.",
    "verify": "A decoding step's forward pass and sampling.",
}


def start_at_zero(counter: Any, **tags: str) -> Any:
    counter._record(0, tags or None)
    return counter


class TargetMetrics:
    def __init__(self) -> None:
        from ray.serve import metrics

        self._counters = {
            key: start_at_zero(metrics.Counter(f"foredraft_{name}", text))
            for key, (name, text) in _COUNTERS.items()
        }
        self._gauges = {name: metrics.Gauge(f"foredraft_{name}", text) for name, text in _GAUGES.items()}
        self._times = {
            name: metrics.Histogram(f"foredraft_{name}_seconds", text, _SECONDS)
            for name, text in _HISTOGRAMS.items()
        }
        self._positions = [
            metrics.Counter(f"foredraft_position_{kind}", f"Drafts {kind} at each position.", ("position",))
            for kind in ("proposed", "accepted")
        ]
        self._rounds, self._reported_rounds = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
        self._reported = dict.fromkeys(_COUNTERS, 0)

    def on_step(self, step: Step) -> None:
        self._rounds.update([(record.proposed, record.accepted) for record in step.decoding])
        if not step.prefill_tokens:
            self._times["verify"].observe((step.verify.end - step.verify.start) / 1e9)
            if step.draft:
                self._times["draft"].observe((step.draft.end - step.draft.start) / 1e9)

    def on_reply(self, ttft: float, decoding: float, tokens: int, sequences: int) -> None:
        self._times["ttft"].observe(ttft)
        if tokens > sequences:
            self._times["tpot"].observe(decoding * sequences / (tokens - sequences))

    def report(self, status: Mapping[str, Any], drafter_connected: bool | None) -> None:
        """Counters move here, every few seconds, so that a round pays for none of them."""
        new = {key: status[key] - self._reported[key] for key in _COUNTERS}
        for key, counter in self._counters.items():
            self._reported[key] = status[key]
            counter._record(new[key])
        rounds = Counter(dict(self._rounds))
        fresh, self._reported_rounds = rounds - self._reported_rounds, rounds
        for position in range(1, max((proposed for proposed, _ in fresh), default=0) + 1):
            for index, counter in enumerate(self._positions):
                counter._record(
                    sum(n for key, n in fresh.items() if key[index] >= position), {"position": str(position)}
                )
        values = {
            **status,
            "mean_accepted_length": 1 + new["accepted"] / new["rounds"] if new["rounds"] else None,
            "acceptance_rate": new["accepted"] / new["proposed"] if new["proposed"] else None,
            "capacity_tokens_per_second": status["capacity"]["tokens_per_second"],
            "drafter_broken": bool(status["alarm"]),
            "drafter_connected": drafter_connected,
        }
        for name, gauge in self._gauges.items():
            if values[name] is not None:
                gauge.set(float(values[name]))
