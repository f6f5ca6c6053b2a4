"""What the Python client returns."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Acceptance:
    """How speculation fared on one reply, as vLLM counted it. All is zero without speculation."""

    rounds: int = 0
    proposed: int = 0
    accepted: int = 0
    histogram: tuple[int, ...] = field(default=(), compare=False)  # rounds by the number accepted

    @property
    def rate(self) -> float:
        """The share of the proposed tokens that were accepted."""
        return self.accepted / self.proposed if self.proposed else 0.0

    @property
    def mean_accepted_length(self) -> float:
        """The tokens committed in a mean round, the target's own included."""
        return 1 + self.accepted / self.rounds if self.rounds else 1.0

    @classmethod
    def from_reply(cls, reply: dict[str, Any]) -> "Acceptance":
        """Read `metrics.speculative_decoding` from a reply's JSON, or from a stream's usage event."""
        metrics = reply.get("metrics") or {}
        counts = metrics.get("speculative_decoding")
        if not counts:
            return cls()
        return cls(
            rounds=counts["num_spec_steps"],
            proposed=counts["num_draft_tokens"],
            accepted=counts["num_accepted_draft_tokens"],
            histogram=tuple(counts.get("acceptance_histogram") or ()),
        )


@dataclass(frozen=True)
class Generation:
    """A whole reply. `raw` is its OpenAI JSON, which also has any tool calls, logprobs and reasoning."""

    text: str
    token_ids: list[int]
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    acceptance: Acceptance
    trace_id: str
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Chunk:
    """The next piece of a stream. Only the last has a finish reason and acceptance. `raw` is its event."""

    text: str
    token_ids: list[int]
    trace_id: str
    finish_reason: str | None = None
    acceptance: Acceptance | None = None
    raw: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
