"""What each method's module declares."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair


class Advice(str):
    """A finding that does not stop a deployment."""


# Yields a sentence for each fault: the key, the cause, the fix. Its name is what `foredraft check` lists.
Check = Callable[[Pair], Iterator[str]]


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str
    vllm_name: str
    takes: Literal["tokens", "last hidden state", "layers"]  # from the target
    checkpoint: Literal["needed", "optional", "refused"]  # `speculation.model`
    drafts_a_block: bool = False  # all drafts in one pass
    default_length: int = 7  # the longest that `auto` tries
    longest: Callable[[Pair], int | None] = lambda pair: None  # if the checkpoint limits the length
    recognises: Callable[[Checkpoint], bool] = lambda checkpoint: False
    why_colocated: str | None = None  # None if it can draft remotely
    checks: tuple[Check, ...] = ()
