"""A request's tags: the entries of its W3C `baggage` header, which become attributes of its span."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from opentelemetry import baggage
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context

TAG_PREFIX = "foredraft.tag."  # of an attribute's name
BAGGAGE_HEADER = "baggage"

MOST_TAGS = 16
MOST_KEY_CHARACTERS = 64
MOST_VALUE_CHARACTERS = 128
_MOST_HEADER_BYTES = 8192  # the standard's limit, past which entries are dropped
_KEY = re.compile(rf"[\w!#$%&'*+.^`|~-]{{1,{MOST_KEY_CHARACTERS}}}", re.ASCII)


def read_tags(headers: Mapping[str, str]) -> tuple[dict[str, str], int]:
    """Return the first tags of a request with their values cut to size, and how many entries are left out."""
    header = headers.get(BAGGAGE_HEADER)
    if not header:
        return {}, 0
    entries = baggage.get_all(W3CBaggagePropagator().extract({BAGGAGE_HEADER: header}, Context()))
    keys = [key for key in entries if len(key) <= MOST_KEY_CHARACTERS]
    tags = {key: str(entries[key])[:MOST_VALUE_CHARACTERS] for key in keys[:MOST_TAGS]}
    return tags, len(_entries(header)) - len(tags)


def baggage_with(tags: Mapping[str, object], header: str = "") -> str:
    """Return a `baggage` header that begins with these tags, and goes on with another's other entries.

    Raises `ValueError` for a tag that would not arrive whole.
    """
    if len(tags) > MOST_TAGS:
        raise ValueError(f"got {len(tags)}; the limit is {MOST_TAGS}")
    entries = [_entry(key, value) for key, value in tags.items()]
    if len(",".join(entries)) > _MOST_HEADER_BYTES:
        raise ValueError(f"they take over {_MOST_HEADER_BYTES} bytes in a header; use shorter values")
    others = [entry for entry in _entries(header) if entry.partition("=")[0].strip() not in tags]
    return ",".join(entries + others)


def _entry(key: object, value: object) -> str:
    if not isinstance(key, str) or not _KEY.fullmatch(key):
        raise ValueError(
            f"{key!r} is no key; use 1 to {MOST_KEY_CHARACTERS} ASCII letters, digits, dots, dashes or "
            "underscores"
        )
    if not isinstance(value, str | int | float):
        raise ValueError(f"the value of {key} is a {type(value).__name__}; pass a string or a number")
    text = str(value)
    if len(text) > MOST_VALUE_CHARACTERS:
        raise ValueError(
            f"the value of {key} has {len(text)} characters; the limit is {MOST_VALUE_CHARACTERS}"
        )
    return f"{key}={quote(text, safe='')}"


def _entries(header: str) -> list[str]:
    return [entry.strip() for entry in header.split(",") if entry.strip()]
