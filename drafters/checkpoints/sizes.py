"""How much a Drafter replica loads."""

from collections.abc import Collection
from dataclasses import replace

from foredraft.cluster.placement.memory import ModelSize
from foredraft.drafters.checkpoints.pair import Pair, borrowable
from foredraft.drafters.methods import method_of
from foredraft.drafters.methods.mtp import is_head


def drafter_size(pair: Pair) -> ModelSize | None:
    """Its own weights and those that it borrows from the target. None if either cannot be read."""
    size, target = pair.drafter.size(), pair.target
    if size is None or method_of(pair).takes == "tokens":
        return size
    if target.size() is None:
        return None
    own: Collection[str] = ()  # of a pickle, whose names cannot be read, both are taken to be borrowed
    if pair.separate and pair.separate.weight_bytes():
        own = pair.separate.tensors
    parts = [part for part in ("embed_tokens", "lm_head") if not any(part in name for name in own)]
    borrowed = target.weight_bytes({borrowable(part, target.tensors) for part in parts}.__contains__)
    if pair.separate:
        return replace(size, weight_bytes=size.weight_bytes + borrowed)
    return replace(
        size, layers=1, weight_bytes=target.weight_bytes(lambda name: is_head(name, target)) + borrowed
    )
