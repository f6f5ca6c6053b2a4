"""A small language model with the target's tokenizer, drafting token by token."""

from collections.abc import Iterator

from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import checks
from foredraft.drafters.methods.method import Method


def drafter_tensors(pair: Pair) -> Iterator[str]:
    yield from checks.whole_model(pair.drafter)


DRAFT_MODEL = Method(
    name="draft_model",
    vllm_name="draft_model",
    takes="tokens",
    checkpoint="needed",
    recognises=lambda checkpoint: True,
    checks=(checks.vocabulary_size, checks.tokenizer, checks.drafter_context, drafter_tensors),
)
