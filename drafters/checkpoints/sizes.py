"""How much memory the weights on a Drafter replica take."""

from collections.abc import Collection
from dataclasses import replace

from foredraft.cluster.placement.memory import ModelSize
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.drafters.checkpoints.pair import BORROWABLE_PARTS, Pair, borrowable
from foredraft.drafters.methods import method_of
from foredraft.drafters.methods.mtp import is_head


def drafter_size(pair: Pair, float_bytes: int = 2) -> ModelSize | None:
    """Return the size of a remote drafter, with the weights that it borrows from the target.

    It is None if the drafter's weights or the borrowed ones cannot be read.
    """
    size = pair.drafter.size(float_bytes)
    if size is None:
        return None
    if method_of(pair).takes == "tokens":  # a whole language model, which borrows nothing
        return size

    target = pair.target
    if target.size() is None:
        return None
    try:
        borrowed_bytes = _borrowed_bytes(pair, float_bytes)
    except UnreadError:  # the target is a pickle, whose size is known and whose tensors are not
        return None
    if pair.separate:
        return replace(size, weight_bytes=size.weight_bytes + borrowed_bytes)

    # An MTP head: of all the target's layers, only the head's one is loaded.
    head_bytes = target.weight_bytes(lambda name: is_head(name, target), float_bytes)
    return replace(size, layers=1, weight_bytes=head_bytes + borrowed_bytes)


def _borrowed_bytes(pair: Pair, float_bytes: int) -> int:
    """Return the size of the target's embedding and head, leaving out any that the drafter has itself."""
    # The names in a pickle cannot be read, so such a drafter is taken to borrow both.
    own_names: Collection[str] = ()
    if pair.separate and pair.separate.weight_bytes():
        own_names = pair.separate.tensors

    borrowed_names: set[str | None] = set()
    for part in BORROWABLE_PARTS:
        if not any(part in name for name in own_names):
            borrowed_names.add(borrowable(part, pair.target.tensors))
    return pair.target.weight_bytes(lambda name: name in borrowed_names, float_bytes)
