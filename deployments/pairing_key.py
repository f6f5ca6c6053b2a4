"""Which targets and drafters can work together, while a change rolls through their pools."""

import hashlib

from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import method_of


def pairing_key(pair: Pair) -> str:
    """Return a digest of what a target and its drafter must agree on.

    Any draft model for the target's tokens will do. A drafter that takes hidden states must be the one whose
    checkpoint told the target which to send.
    """
    config = pair.config
    method = method_of(pair)
    parts = [config.model, method.name]
    if method.takes != "tokens":
        parts += [config.speculation.model or "", config.speculation.subfolder or ""]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
