"""What is gathered about a request while it runs. It stays bounded, however long the reply grows."""

import math
from dataclasses import dataclass, field

from foredraft.telemetry.context import TraceContext
from foredraft.telemetry.records import Round
from foredraft.telemetry.tracing.span import Attributes
from foredraft.telemetry.tracing.sums import RoundSums, regroup, sum_rounds

ADAPTER_ATTRIBUTE = "foredraft.adapter"  # of a request that uses a LoRA adapter: its name
# If the application learns: the drafter's version at a request's end, and at its start if that differs.
VERSION_ATTRIBUTE = "foredraft.drafter_version"
EARLIER_VERSION_ATTRIBUTE = "foredraft.earlier_drafter_version"
CANCELLED = "cancelled"  # the error of a request whose client has left

_BLOCK_ROUNDS = 32
_MOST_BLOCKS = 128


class Overflow:
    """A sequence's rounds past those that could get spans of their own, summed in blocks as they come.

    The latest are left as they are, since they may turn out to be past the end of the reply.
    """

    def __init__(self, previous: Round) -> None:
        self.records = 0
        self.committed = 0
        self._blocks: list[RoundSums] = []
        self._previous = previous  # the record before the first of `_latest`
        self._latest: list[Round] = []

    def add(self, record: Round) -> None:
        self.records += 1
        self.committed += record.committed
        self._latest.append(record)
        if len(self._latest) == 2 * _BLOCK_ROUNDS:
            self._sum_a_block()

    def parts(self) -> list[RoundSums]:
        """Return the sums of each block, and then of each of the latest rounds."""
        pairs = zip(self._latest, [self._previous, *self._latest], strict=False)
        return self._blocks + [sum_rounds([record], previous) for record, previous in pairs]

    def _sum_a_block(self) -> None:
        block = self._latest[:_BLOCK_ROUNDS]
        del self._latest[:_BLOCK_ROUNDS]
        self._blocks.append(sum_rounds(block, self._previous))
        self._previous = block[-1]
        if len(self._blocks) > _MOST_BLOCKS:
            self._blocks = regroup(self._blocks, _MOST_BLOCKS // 2)


@dataclass
class Choice:
    """One generated sequence of a reply."""

    rounds: list[Round] = field(default_factory=list)  # the chunks of its prefill, and then its first rounds
    # The tokens in the reply. The engine may commit more: it runs past a stop string until it hears of it.
    delivered: int = 0
    finish_reason: str | None = None
    # These two are filled only if text is captured.
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    room: float = math.inf  # for more decoding rounds in `rounds`; the rest go to `overflow`
    overflow: Overflow | None = None

    @property
    def records(self) -> int:
        """How many records it has been given."""
        return len(self.rounds) + (self.overflow.records if self.overflow else 0)

    @property
    def committed(self) -> int:
        """The tokens of those records."""
        later = self.overflow.committed if self.overflow else 0
        return sum([record.committed for record in self.rounds]) + later

    @property
    def complete(self) -> bool:
        """Whether the records of every delivered token have arrived."""
        return self.committed >= self.delivered

    def add(self, record: Round) -> None:
        """Take the sequence's next record."""
        if self.overflow is not None:
            self.overflow.add(record)
        elif record.prefill or not self.rounds:
            self.rounds.append(record)
        elif self.room > 0:
            self.room -= 1
            self.rounds.append(record)
        else:
            self.overflow = Overflow(previous=self.rounds[-1])
            self.overflow.add(record)


@dataclass(eq=False)
class RequestTrace:
    """Everything that is gathered about one request while it runs, from which its spans are built."""

    context: TraceContext
    attributes: Attributes
    choices: dict[str, Choice] = field(default_factory=dict)  # by the engine's request id
    input_tokens: int = 0
    prompts: list[str] = field(default_factory=list)  # only if text is captured
    ended_ns: int = 0
    error: str | None = None  # a failure of the server's, or `CANCELLED`
    generates: bool = True  # False for a call that only the tokenizer answers
    longest_prefill: int = 0  # the most tokens of one of its prompts that were not in the cache
    taken_ns: int = 0  # when this target took it up
    is_lost: bool = False  # its error was raised to the gateway, which may try another target

    @property
    def has_failed(self) -> bool:
        """Whether it ended in a failure of the server's. A client's leaving is none."""
        return bool(self.error) and self.error != CANCELLED
