"""The result of drafting, as both ends of remote drafting hold it."""

from typing import NamedTuple


class Drafts(NamedTuple):
    """A proposal for each request of a batch, in the batch's order. A proposal may be empty."""

    tokens: list[list[int]]
    # From a confidence head: each draft's chance of acceptance if those before it are accepted.
    confidences: list[list[float]] | None = None
