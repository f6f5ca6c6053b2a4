"""What each method's module declares."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair


class Advice(str):
    """A finding that is shown to the operator and does not stop a deployment."""


# A check yields one sentence for each fault, which gives the configuration's key, the cause and the fix.
# It raises `UnreadError` if it cannot be made here. `foredraft check` lists it by its function's name.
Check = Callable[[Pair], Iterator[str]]


@dataclass(frozen=True, kw_only=True)
class Method:
    """One way of drafting: what it needs, how many tokens it can propose, and how to check its drafter."""

    # Its name in `speculation.method`.
    name: str
    # Its name in vLLM's speculative configuration.
    vllm_name: str
    # What the drafter reads from the target. "layers" means the hidden states of several inner layers.
    takes: Literal["tokens", "last hidden state", "layers"]
    # Whether the drafter has a checkpoint of its own, which `speculation.model` names.
    checkpoint: Literal["needed", "optional", "refused"]
    # Whether one forward pass gives a whole proposal, and not one token of it.
    drafts_a_block: bool = False
    # The longest proposal that `auto` tries, unless the checkpoint has a limit.
    default_length: int = 7
    # Returns that limit, or None if the checkpoint has none.
    longest: Callable[[Pair], int | None] = lambda pair: None
    # Returns whether a checkpoint is a drafter for this method.
    recognises: Callable[[Checkpoint], bool] = lambda checkpoint: False
    # Why it cannot be disaggregated, as the end of a sentence. None if it can.
    why_colocated: str | None = None
    # The checks that a pair must pass, beyond those in `checkpoints/review.py`.
    checks: tuple[Check, ...] = ()
