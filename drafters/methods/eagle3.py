"""EAGLE-3: a layer over three of the target's hidden states, fused, drafting token by token."""

from collections.abc import Iterator

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import checks
from foredraft.drafters.methods.method import Method


def drafter_tensors(pair: Pair) -> Iterator[str]:
    yield from checks.missing_from_head(pair.drafter)


def _recognises(checkpoint: Checkpoint) -> bool:
    if "eagle3" in checkpoint.format_names or "draft_vocab_size" in checkpoint.config:
        return True
    # The method's authors publish plain Llama configurations, so only a layer's extra norm may tell.
    return any(name.endswith(".hidden_norm.weight") for name in checkpoint.tensors)


EAGLE3 = Method(
    name="eagle3",
    vllm_name="eagle3",
    takes="layers",
    checkpoint="needed",
    recognises=_recognises,
    checks=(*checks.FOR_A_HEAD, drafter_tensors),
)
