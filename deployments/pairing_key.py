"""Which targets and drafters can work together, while a change rolls through their pools."""

import hashlib

from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.learning.messages import basis_of
from foredraft.drafters.methods import method_of

# The keys of `speculation`, beside `model`, that decide which hidden states travel and in what form.
_CHECKPOINT_OPTIONS = ("subfolder", "revision", "quantization")


def pairing_key(pair: Pair) -> str:
    """Return a digest of what a target and its drafter must agree on.

    Any draft model for the target's tokens will do. A drafter that takes hidden states must be the one whose
    checkpoint told the target which to send. The target's sizes count too, since its name may come to stand
    for other weights. Lengths, limits and number formats may differ, at the cost of some drafts.
    """
    config = pair.config
    method = method_of(pair)
    parts = [config.model, method.name, _size_of_target(pair, "vocab_size")]
    if method.takes != "tokens":
        parts.append(_size_of_target(pair, "hidden_size"))
        parts.append(config.speculation.model or "")
        parts += [str(config.speculation.options.get(option) or "") for option in _CHECKPOINT_OPTIONS]
    if config.learning is not None:  # a drafter that does not learn would be asked for versions that it lacks
        parts.append(basis_of(config))
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _size_of_target(pair: Pair, key: str) -> str:
    try:
        return str(pair.target.number(key))
    except UnreadError:
        return ""
