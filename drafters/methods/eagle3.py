"""EAGLE-3: a layer over three of the target's hidden states, fused, drafting token by token."""

from collections.abc import Iterator

from foredraft.drafters.checkpoints import Checkpoint
from foredraft.drafters.methods import checks
from foredraft.drafters.methods.method import Method
from foredraft.drafters.pair import Pair


def drafter_tensors(pair: Pair) -> Iterator[str]:
    yield from checks.missing_from_head(pair.drafter)


def _recognises(checkpoint: Checkpoint) -> bool:
    # The method's authors publish plain Llama configurations, which only their pruned vocabulary gives away.
    marks = f"{checkpoint.architecture} {checkpoint.config.get('speculators_model_type')}".lower()
    return "eagle3" in marks or "draft_vocab_size" in checkpoint.config


EAGLE3 = Method(
    name="eagle3",
    vllm_name="eagle3",
    takes="layers",
    checkpoint="needed",
    recognises=_recognises,
    checks=(*checks.FOR_A_HEAD, drafter_tensors),
)
