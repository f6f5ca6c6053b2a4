"""What the Python client returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Acceptance:
    """How speculation fared on one reply, in all its rounds. All is zero without speculation."""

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
class ToolCallDelta:
    """A streamed piece of a tool call. The first piece of a call has its id and its name."""

    index: int  # which of the reply's calls it belongs to
    id: str | None = None
    name: str | None = None
    arguments: str = ""  # the next characters of the JSON


@dataclass(frozen=True)
class ToolCall:
    """A function that the model asks to have called."""

    id: str
    name: str
    arguments: str  # JSON as the model wrote it, which may be malformed or cut short

    @classmethod
    def from_deltas(cls, deltas: Iterable[ToolCallDelta]) -> list["ToolCall"]:
        """Join the pieces that a stream has brought into whole calls."""
        calls: dict[int, ToolCall] = {}
        for delta in deltas:
            so_far = calls.get(delta.index, cls("", "", ""))
            calls[delta.index] = cls(
                id=delta.id or so_far.id,
                name=delta.name or so_far.name,
                arguments=so_far.arguments + delta.arguments,
            )
        return [calls[index] for index in sorted(calls)]


@dataclass(frozen=True)
class TopLogprob:
    """One of the likeliest tokens at a position."""

    token: str
    logprob: float
    utf8: bytes | None = None  # only a chat has it; a token may be part of a character


@dataclass(frozen=True)
class TokenLogprob:
    """A token of the output with its log probability, and the likeliest tokens at its position."""

    token: str
    logprob: float | None  # None for the first token of an echoed prompt
    top_logprobs: list[TopLogprob] = field(default_factory=list)  # the likeliest first
    utf8: bytes | None = None  # only a chat has it; a token may be part of a character


@dataclass(frozen=True)
class Generation:
    """A whole reply. `raw` is its OpenAI JSON."""

    text: str
    token_ids: list[int]
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    acceptance: Acceptance
    trace_id: str
    raw: dict[str, Any] = field(repr=False, compare=False)
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str = ""
    logprobs: list[TokenLogprob] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Chunk:
    """The next piece of a stream. Only the last has a finish reason and acceptance. `raw` is its event."""

    text: str
    token_ids: list[int]
    trace_id: str
    finish_reason: str | None = None
    acceptance: Acceptance | None = None
    raw: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    reasoning: str = ""
    logprobs: list[TokenLogprob] = field(default_factory=list, repr=False)
