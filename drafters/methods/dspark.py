"""DSpark: a DFlash pass, and then a Markov head that ties each proposed token to the one before it.

It may also have a confidence head, which predicts whether each token will be accepted. Most DSpark drafters
are checkpoints of their own, but some targets have one built in.
"""

from collections.abc import Iterator
from dataclasses import replace

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import checks, dflash, tensors
from foredraft.drafters.methods.method import Method

_MODEL_TYPES_THAT_MAY_HOLD_IT = ("deepseek_v4", "mistral_large_4", "inkling2")


def holds_drafter(target: Checkpoint) -> bool:
    """Return whether this is a target with DSpark's stages among its own tensors, as DeepSeek-V4 may be."""
    if _recognises(target):  # it is a drafter itself
        return False
    model_type = str(target.text.get("model_type"))
    if not model_type.startswith(_MODEL_TYPES_THAT_MAY_HOLD_IT):
        return False
    return target.setting("mtp_config") is not None or any("dspark" in key for key in target.text)


def block_size(pair: Pair) -> Iterator[str]:
    """Check that a proposal fits in the block that the drafter was trained on."""
    yield from dflash.past_the_block(pair, _longest(pair))


def confidence_head(pair: Pair) -> Iterator[str]:
    """Check that the drafter has the confidence head that adaptive verification needs."""
    if pair.config.speculation.verifies_adaptively and not pair.drafter.setting("enable_confidence_head"):
        yield "speculation.enable_adaptive_verification: this drafter has no confidence head; remove the key"


def drafter_tensors(pair: Pair) -> Iterator[str]:
    """Check that the drafter's checkpoint is complete, with its Markov head and any confidence head."""
    own_tensors = ["markov_head.markov_w1", "markov_head.markov_w2"]
    if pair.drafter.setting("enable_confidence_head"):
        own_tensors.append("confidence_head")
    yield from tensors.missing_from_head(pair.drafter, *own_tensors)


def _longest(pair: Pair) -> int | None:
    built_in = pair.drafter.setting("mtp_config") or {}
    if "depth" in built_in:  # Mistral Large 4
        return int(built_in["depth"])
    if "block_size" in built_in:  # Inkling2, whose anchor does not draft
        return int(built_in["block_size"]) - 1
    is_from_speculators = "speculators_config" in pair.drafter.config
    return dflash.block_length(pair.drafter, anchor_drafts=not is_from_speculators)


def _recognises(checkpoint: Checkpoint) -> bool:
    if "dspark" in checkpoint.format_names:
        return True
    return checkpoint.setting("markov_rank") is not None and not dflash.is_variant(checkpoint)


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
