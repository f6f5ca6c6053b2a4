"""vLLM's other methods with a model. They run colocated, and vLLM's own checks do most of the judging."""

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.methods import checks
from foredraft.drafters.methods.method import Method

_NOT_HOSTED = "a Drafter replica cannot host it"


def _is_eagle(checkpoint: Checkpoint) -> bool:
    """Its layer takes a token and one hidden state, joined by `fc`."""
    return "eagle" in checkpoint.format_names or "fc.weight" in checkpoint.tensors


EAGLE = Method(
    name="eagle",
    vllm_name="eagle",
    takes="last hidden state",
    checkpoint="needed",
    recognises=_is_eagle,
    why_colocated=_NOT_HOSTED,
    checks=(checks.vocabulary_size, checks.tokenizer, checks.hidden_size, checks.drafter_context),
)
DFLY = Method(
    name="dfly",
    vllm_name="dfly",
    takes="layers",
    checkpoint="optional",
    drafts_a_block=True,
    why_colocated=_NOT_HOSTED,
)
