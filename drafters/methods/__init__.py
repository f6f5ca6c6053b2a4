"""The drafting methods. A new one needs its module, a place here and a name in `cluster/speculation.py`."""

import contextlib

from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints import Checkpoint, UnreadError
from foredraft.drafters.methods.dflash import DFLASH
from foredraft.drafters.methods.draft_model import DRAFT_MODEL
from foredraft.drafters.methods.dspark import DSPARK
from foredraft.drafters.methods.eagle3 import EAGLE3
from foredraft.drafters.methods.gemma4_mtp import GEMMA4_MTP
from foredraft.drafters.methods.lookup import NGRAM, NONE, SUFFIX
from foredraft.drafters.methods.method import Method
from foredraft.drafters.methods.mtp import MTP
from foredraft.drafters.pair import Pair

# A checkpoint belongs to the first that recognises it.
METHODS = {
    method.name: method
    for method in (NONE, NGRAM, SUFFIX, MTP, GEMMA4_MTP, DSPARK, DFLASH, EAGLE3, DRAFT_MODEL)
}


def made_for(checkpoint: Checkpoint) -> Method:
    return next(method for method in METHODS.values() if method.recognises(checkpoint))


def method_of(pair: Pair) -> Method:
    """vLLM calls both kinds of MTP `mtp`, so their checkpoint tells them apart, or else its name."""
    method = METHODS[pair.config.speculation.method]
    if method is MTP and pair.separate:
        try:
            return GEMMA4_MTP if GEMMA4_MTP.recognises(pair.separate) else MTP
        except (UnreadError, DeployError):
            return GEMMA4_MTP if "assistant" in pair.separate.name.lower() else MTP
    return method


def longest_proposal(pair: Pair) -> int:
    """0 means plain decoding."""
    method = method_of(pair)
    if method is NONE or pair.asked_length:
        return pair.asked_length * (method is not NONE)
    with contextlib.suppress(UnreadError):
        return method.longest(pair) or method.default_length
    return method.default_length
