"""Which keys of a config are likely to hold a secret."""

import re

# A collector's address may carry a password or a token, so it counts too.
_SECRET_NAME = re.compile(r"(token|key|secret|password|headers)$|otlp_endpoint", re.IGNORECASE)


def looks_like_secret(name: str, value: object) -> bool:
    """Return whether the value of this key or environment variable should stay out of logs and reports."""
    if isinstance(value, bool):  # a switch, such as vLLM's `enable_request_id_headers`
        return False
    return _SECRET_NAME.search(name) is not None


def holds_a_secret(name: str, value: object) -> bool:
    """Return whether this value looks like a secret, or has one inside it at any depth."""
    if looks_like_secret(name, value):
        return True
    if isinstance(value, dict):
        return any(holds_a_secret(str(key), inner) for key, inner in value.items())
    if isinstance(value, list):
        return any(holds_a_secret(name, inner) for inner in value)
    return False
