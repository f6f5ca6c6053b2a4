"""Gemma 4 MTP: a separate checkpoint, the *assistant*, drafts token by token over the target's KV cache."""

from collections.abc import Iterator

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import checks, tensors
from foredraft.drafters.methods.method import Method


def shared_cache(pair: Pair) -> Iterator[str]:
    """Check that the target's KV cache is one that the assistant can attend to."""
    target_type = str(pair.target.config.get("model_type"))
    if not target_type.startswith("gemma4"):
        yield (
            "speculation.model: this assistant reads a Gemma 4 cache, and the target is a "
            f"{pair.target.architecture}; {checks.OTHER_DRAFTER}"
        )
        return

    drafter_head_size = pair.drafter.number("head_dim")
    target_head_size = pair.target.number("head_dim")
    if drafter_head_size != target_head_size:
        yield (
            f"speculation.model: head size {drafter_head_size} does not match the target's "
            f"{target_head_size}; {checks.OTHER_DRAFTER}"
        )


def drafter_tensors(pair: Pair) -> Iterator[str]:
    """Check that the assistant's checkpoint is complete. Its layers compute no keys of their own."""
    drafter = pair.drafter
    layers = tensors.layer_names(drafter)
    absent = tensors.missing_at_top_level(
        drafter, "pre_projection", "post_projection", "embed_tokens", "norm.weight"
    )
    absent += tensors.missing_layer_parts(drafter, layers, but="self_attn.k_proj")
    yield from tensors.report_missing(drafter, absent)


def _recognises(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


GEMMA4_MTP = Method(
    name="gemma4_mtp",
    vllm_name="mtp",
    takes="last hidden state",
    checkpoint="needed",
    recognises=_recognises,
    why_colocated="its assistant reads the target's KV cache, which stays on the target's GPUs",
    checks=(checks.vocabulary_size, checks.tokenizer, checks.hidden_size, shared_cache, drafter_tensors),
)
