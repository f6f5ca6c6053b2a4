"""A draft model: a small language model with the target's tokenizer, which drafts token by token."""

from collections.abc import Iterator

from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import checks, tensors
from foredraft.drafters.methods.method import Method


def drafter_tensors(pair: Pair) -> Iterator[str]:
    """Check that the drafter's checkpoint is complete."""
    yield from tensors.missing_from_model(pair.drafter)


DRAFT_MODEL = Method(
    name="draft_model",
    vllm_name="draft_model",
    takes="tokens",
    checkpoint="needed",
    recognises=lambda checkpoint: True,  # whatever no other method has recognised
    checks=(checks.vocabulary_size, checks.tokenizer, checks.drafter_context, drafter_tensors),
)
