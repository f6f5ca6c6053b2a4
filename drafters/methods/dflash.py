"""DFlash: the target's hidden states become keys and values, and one pass fills a block of masked tokens.

A block opens with the last token that the target committed, the *anchor*. Mask tokens fill the rest of it.
"""

from collections.abc import Iterator

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import checks, tensors
from foredraft.drafters.methods.method import Method

_BLOCK_SIZE_KEYS = ("block_size", "dspark_block_size")
_MASK_TOKEN_KEYS = ("mask_token_id", "dspark_noise_token_id", "pard_token", "ptd_token_id")
_VARIANTS = ("dflash2", "dspine", "lilicorr", "xpress")


def block_length(drafter: Checkpoint, anchor_drafts: bool) -> int | None:
    """Return how many tokens a block proposes, or None if the drafter states no block size.

    Each mask gives one, and in some checkpoints so does the anchor. `anchor_drafts` is what to assume of a
    checkpoint that does not say.
    """
    stated = drafter.setting("sample_from_anchor")
    if stated is not None:
        anchor_drafts = bool(stated)
    size = drafter.setting(*_BLOCK_SIZE_KEYS)
    if size is None:
        return None
    return int(size) if anchor_drafts else int(size) - 1


def past_the_block(pair: Pair, longest: int | None) -> Iterator[str]:
    """Report a configured proposal length above `longest`, the most that a block proposes."""
    if longest is None or pair.asked_length <= longest:
        return
    size = pair.drafter.setting(*_BLOCK_SIZE_KEYS)
    block = f"a block of {size}" if size else "a block"
    yield (
        f"speculation.num_speculative_tokens: {pair.asked_length} is more than the {longest} that {block} "
        f"was trained to draft; use {longest} or less, or auto"
    )


def is_variant(checkpoint: Checkpoint) -> bool:
    """Return whether this is one of the other drafters that vLLM runs under the method `dflash`."""
    return any(variant in checkpoint.format_names for variant in _VARIANTS)


def block_size(pair: Pair) -> Iterator[str]:
    """Check that a proposal fits in the block that the drafter was trained on."""
    yield from past_the_block(pair, _longest(pair))


def mask_token(pair: Pair) -> Iterator[str]:
    """Check that the drafter names a mask token from its own vocabulary."""
    token_id = pair.drafter.setting(*_MASK_TOKEN_KEYS)
    if token_id not in range(pair.drafter.number("vocab_size")):
        yield (
            f"speculation.model: mask_token_id is {token_id}, which is no token of its vocabulary; "
            f"{checks.RESTORE_CONFIG}"
        )


def drafter_tensors(pair: Pair) -> Iterator[str]:
    """Check that the drafter's checkpoint is complete."""
    yield from tensors.missing_from_head(pair.drafter)


def _longest(pair: Pair) -> int | None:
    return block_length(pair.drafter, anchor_drafts=False)


def _recognises(checkpoint: Checkpoint) -> bool:
    if "dflash" in checkpoint.format_names or is_variant(checkpoint):
        return True
    # Some have an architecture of their own, but each says which of the target's layers it reads.
    return "dflash_config" in checkpoint.config or "target_layer_ids" in checkpoint.config


DFLASH = Method(
    name="dflash",
    vllm_name="dflash",
    takes="layers",
    checkpoint="needed",
    drafts_a_block=True,
    longest=_longest,
    recognises=_recognises,
    checks=(*checks.FOR_A_HEAD, block_size, mask_token, drafter_tensors),
)
