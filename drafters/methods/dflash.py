"""DFlash: the target's hidden states become keys and values, and one pass fills a block of masked tokens."""

from collections.abc import Iterator

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import checks
from foredraft.drafters.methods.method import Method


def block_length(drafter: Checkpoint, anchor_drafts: bool) -> int | None:
    """A block opens with the target's own token, the anchor, from which only some checkpoints draft."""
    if (stated := drafter.setting("sample_from_anchor")) is not None:
        anchor_drafts = bool(stated)
    block = drafter.setting("block_size", "dspark_block_size")
    return None if block is None else int(block) - (not anchor_drafts)


def past_the_block(pair: Pair, longest: int | None) -> Iterator[str]:
    if longest is not None and pair.asked_length > longest:
        size = pair.drafter.setting("block_size", "dspark_block_size")
        yield (
            f"speculation.num_speculative_tokens: {pair.asked_length} is more than the {longest} that a "
            f"block {f'of {size} ' if size else ''}was trained to draft; use {longest} or less, or auto"
        )


def _longest(pair: Pair) -> int | None:
    return block_length(pair.drafter, anchor_drafts=False)


def block_size(pair: Pair) -> Iterator[str]:
    yield from past_the_block(pair, _longest(pair))


def mask_token(pair: Pair) -> Iterator[str]:
    token = pair.drafter.setting("mask_token_id", "dspark_noise_token_id", "pard_token", "ptd_token_id")
    if token not in range(pair.drafter.number("vocab_size")):
        yield (
            f"speculation.model: mask_token_id is {token}, which is no token of its vocabulary; "
            "restore the config.json that it was trained with"
        )


def drafter_tensors(pair: Pair) -> Iterator[str]:
    yield from checks.missing_from_head(pair.drafter)


def is_variant(checkpoint: Checkpoint) -> bool:
    """Whether it is one of the other drafters that vLLM runs under this method."""
    return any(name in checkpoint.format_names for name in ("dflash2", "dspine", "lilicorr", "xpress"))


def _recognises(checkpoint: Checkpoint) -> bool:
    """Some have an architecture of their own, but each says which of the target's layers it reads."""
    named = "dflash" in checkpoint.format_names or is_variant(checkpoint)
    return named or "dflash_config" in checkpoint.config or "target_layer_ids" in checkpoint.config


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
