"""The result of drafting, as both ends of remote drafting hold it."""

from typing import NamedTuple


class Drafts(NamedTuple):
    tokens: list[list[int]]
    confidences: list[list[float]] | None = None
