"""DSpark: a DFlash pass, then a Markov head that ties each draft to the last, and a confidence head."""

from collections.abc import Iterator

from foredraft.drafters.methods import checks, dflash
from foredraft.drafters.methods.method import Method
from foredraft.drafters.pair import Pair


def _longest(pair: Pair) -> int | None:
    return dflash.block_length(pair.drafter, anchor_drafts="speculators_config" not in pair.drafter.config)


def block_size(pair: Pair) -> Iterator[str]:
    yield from dflash.past_the_block(pair, _longest(pair))


def confidence_head(pair: Pair) -> Iterator[str]:
    if pair.config.speculation.trims and not pair.drafter.setting("enable_confidence_head"):
        yield "speculation.enable_adaptive_verification: this drafter has no confidence head; remove the key"


def drafter_tensors(pair: Pair) -> Iterator[str]:
    confidence = ["confidence_head"] * bool(pair.drafter.setting("enable_confidence_head"))
    yield from checks.missing_from_head(
        pair.drafter, "markov_head.markov_w1", "markov_head.markov_w2", *confidence
    )


DSPARK = Method(
    name="dspark",
    vllm_name="dspark",
    takes="layers",
    checkpoint="needed",
    longest=_longest,
    recognises=lambda checkpoint: (
        "dspark" in checkpoint.architecture.lower() or "markov_rank" in checkpoint.config
    ),
    checks=(*checks.FOR_A_HEAD, block_size, dflash.mask_token, confidence_head, drafter_tensors),
)
