"""The drafting methods. A new one needs its module, a place here and a name in `cluster/config/speculation.py`."""

import contextlib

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

# A checkpoint belongs to the first that recognises it.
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
    return next(method for method in METHODS.values() if method.recognises(checkpoint))


def method_of(pair: Pair) -> Method:
    """vLLM has one name for two kinds of MTP and of DSpark, so the checkpoint tells them apart."""
    method = METHODS[pair.config.speculation.method]
    if method is DSPARK:
        with contextlib.suppress(UnreadError, DeployError):
            return BUILT_IN_DSPARK if holds_drafter(pair.drafter) else DSPARK
    if method is MTP and pair.separate:
        try:
            return GEMMA4_MTP if GEMMA4_MTP.recognises(pair.separate) else MTP
        except (UnreadError, DeployError):
            return GEMMA4_MTP if "assistant" in pair.separate.location.lower() else MTP
    return method


def longest_proposal(pair: Pair) -> int:
    """0 means plain decoding."""
    method = method_of(pair)
    if method is NONE or pair.asked_length:
        return pair.asked_length * (method is not NONE)
    with contextlib.suppress(UnreadError):
        return method.longest(pair) or method.default_length
    return method.default_length
