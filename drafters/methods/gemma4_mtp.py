"""Gemma 4 MTP: an assistant checkpoint drafts token by token, attending to the target's own KV cache."""

from collections.abc import Iterator

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair, layer_count
from foredraft.drafters.methods import checks
from foredraft.drafters.methods.method import Method


def shared_cache(pair: Pair) -> Iterator[str]:
    if not str(pair.target.config.get("model_type")).startswith("gemma4"):
        yield (
            "speculation.model: this assistant reads a Gemma 4 cache, and the target is a "
            f"{pair.target.architecture}; {checks.OTHER_DRAFTER}"
        )
    elif (ours := pair.drafter.number("head_dim")) != (theirs := pair.target.number("head_dim")):
        yield (
            f"speculation.model: head size {ours} does not match the target's {theirs}; "
            f"{checks.OTHER_DRAFTER}"
        )


def drafter_tensors(pair: Pair) -> Iterator[str]:
    drafter = pair.drafter
    layers = [f"layers.{index}" for index in range(layer_count(drafter))]
    absent = checks.missing(drafter, "pre_projection", "post_projection", "embed_tokens", "norm.weight")
    absent += checks.missing_layer_parts(drafter, layers, but="self_attn.k_proj")
    yield from checks.report_missing(drafter, absent)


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
