"""DSpark: a DFlash pass, then a Markov head that ties each draft to the last, and a confidence head."""

from collections.abc import Iterator
from dataclasses import replace

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import checks, dflash
from foredraft.drafters.methods.method import Method


def _longest(pair: Pair) -> int | None:
    built_in = pair.drafter.setting("mtp_config") or {}
    if "depth" in built_in:  # Mistral Large 4
        return int(built_in["depth"])
    if "block_size" in built_in:  # Inkling2, whose anchor does not draft
        return int(built_in["block_size"]) - 1
    return dflash.block_length(pair.drafter, anchor_drafts="speculators_config" not in pair.drafter.config)


def block_size(pair: Pair) -> Iterator[str]:
    yield from dflash.past_the_block(pair, _longest(pair))


def confidence_head(pair: Pair) -> Iterator[str]:
    if pair.config.speculation.verifies_adaptively and not pair.drafter.setting("enable_confidence_head"):
        yield "speculation.enable_adaptive_verification: this drafter has no confidence head; remove the key"


def drafter_tensors(pair: Pair) -> Iterator[str]:
    confidence = ["confidence_head"] * bool(pair.drafter.setting("enable_confidence_head"))
    yield from checks.missing_from_head(
        pair.drafter, "markov_head.markov_w1", "markov_head.markov_w2", *confidence
    )


def _recognises(checkpoint: Checkpoint) -> bool:
    has_markov_head = checkpoint.setting("markov_rank") is not None and not dflash.is_variant(checkpoint)
    return "dspark" in checkpoint.format_names or has_markov_head


def holds_drafter(target: Checkpoint) -> bool:
    """Whether this is a target with DSpark's stages among its own tensors, as DeepSeek-V4 may be."""
    kind = str(target.text.get("model_type"))
    if _recognises(target) or not kind.startswith(("deepseek_v4", "mistral_large_4", "inkling2")):
        return False
    return target.setting("mtp_config") is not None or any("dspark" in key for key in target.text)


DSPARK = Method(
    name="dspark",
    vllm_name="dspark",
    takes="layers",
    checkpoint="needed",
    drafts_a_block=True,
    longest=_longest,
    recognises=_recognises,
    checks=(*checks.FOR_A_HEAD, block_size, dflash.mask_token, confidence_head, drafter_tensors),
)
BUILT_IN_DSPARK = replace(
    DSPARK,
    checkpoint="optional",
    why_colocated="this drafter is part of the target's own layers",
    checks=(block_size,),
)
