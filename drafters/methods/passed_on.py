"""vLLM's other methods with a model, which Foredraft passes on to it as they are.

They run only colocated, and vLLM's own checks do most of the judging.
"""

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.methods import checks
from foredraft.drafters.methods.method import Method

_NOT_HOSTED = "a Drafter replica cannot host it"


def _recognises_eagle(checkpoint: Checkpoint) -> bool:
    # The first EAGLE's layer takes a token and one hidden state, which `fc` joins.
    return "eagle" in checkpoint.format_names or "fc.weight" in checkpoint.tensors


EAGLE = Method(
    name="eagle",
    vllm_name="eagle",
    takes="last hidden state",
    checkpoint="needed",
    recognises=_recognises_eagle,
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
