"""The result of drafting, as both ends of remote drafting hold it."""

from typing import NamedTuple


class Drafts(NamedTuple):
    """A proposal for each request of a batch, in the batch's order. A proposal may be empty."""

    tokens: list[list[int]]
    # How sure the drafter is of each draft, from 0 to 1. A request's list is empty if that is not known.
    confidences: list[list[float]] | None = None
