"""The drafting methods. Each is a `Method`: plain data that says what it needs and how to check a drafter.

The drafting itself is done by vLLM's speculator for the method. docs/architecture.md says how to add one.
"""

from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods.dflash import DFLASH
from foredraft.drafters.methods.draft_model import DRAFT_MODEL
from foredraft.drafters.methods.dspark import BUILT_IN_DSPARK, DSPARK, holds_drafter
from foredraft.drafters.methods.eagle3 import EAGLE3
from foredraft.drafters.methods.gemma4_mtp import GEMMA4_MTP
from foredraft.drafters.methods.lookup import NGRAM, NGRAM_GPU, NONE, SUFFIX
from foredraft.drafters.methods.method import Method
from foredraft.drafters.methods.mtp import MTP
from foredraft.drafters.methods.passed_on import DFLY, EAGLE

# The order matters: a checkpoint belongs to the first method that recognises it, and the last recognises any.
METHODS = {
    method.name: method
    for method in (
        NONE,
        NGRAM,
        NGRAM_GPU,
        SUFFIX,
        MTP,
        DFLY,
        GEMMA4_MTP,
        DSPARK,
        DFLASH,
        EAGLE3,
        EAGLE,
        DRAFT_MODEL,
    )
}


def made_for(checkpoint: Checkpoint) -> Method:
    """Return the method that a drafter's checkpoint was made for, whatever the configuration says."""
    return next(method for method in METHODS.values() if method.recognises(checkpoint))


def method_of(pair: Pair) -> Method:
    """Return the method that a pair runs.

    vLLM has one name for two kinds of DSpark, and one for two kinds of MTP. The checkpoint tells them apart.
    """
    method = METHODS[pair.config.speculation.method]
    if method is DSPARK and _has_built_in_dspark(pair.drafter):
        return BUILT_IN_DSPARK
    if method is MTP and pair.separate and _is_gemma4_assistant(pair.separate):
        return GEMMA4_MTP
    return method


def longest_proposal(pair: Pair) -> int:
    """Return the most tokens that a round may propose. 0 means plain decoding.

    That is the configured length or, under `auto`, the checkpoint's limit or else the method's default.
    """
    method = method_of(pair)
    if method is NONE:
        return 0
    if pair.asked_length:
        return pair.asked_length
    try:
        return method.longest(pair) or method.default_length
    except UnreadError:
        return method.default_length


def _has_built_in_dspark(checkpoint: Checkpoint) -> bool:
    try:
        return holds_drafter(checkpoint)
    except (UnreadError, DeployError):
        return False


def _is_gemma4_assistant(checkpoint: Checkpoint) -> bool:
    try:
        return GEMMA4_MTP.recognises(checkpoint)
    except (UnreadError, DeployError):  # then only its name can tell
        return "assistant" in checkpoint.location.lower()
