"""EAGLE-3: one decoder layer reads a fusion of three target hidden states, and drafts token by token."""

from collections.abc import Iterator

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import checks, tensors
from foredraft.drafters.methods.method import Method


def drafter_tensors(pair: Pair) -> Iterator[str]:
    """Check that the drafter's checkpoint is complete."""
    yield from tensors.missing_from_head(pair.drafter)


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
