"""What the drafter's bookkeeping asks of its model."""

from collections.abc import Sequence
from typing import Protocol

import torch

from foredraft.cluster.policies.overlap import Candidates
from foredraft.cluster.prices import Prices
from foredraft.drafters.service.state import DrafterCapacity, DraftRequest
from foredraft.drafters.wire.drafts import Drafts

# The contents of one forward pass: each request, and how many tokens of its backlog the pass computes. The
# token after those is the request's next token, which takes one more row of the pass.
PassWork = Sequence[tuple[DraftRequest, int]]


class HostedModel(Protocol):
    """A draft model with a paged KV cache. It computes, and leaves the choice of blocks to `DraftState`."""

    capacity: DrafterCapacity
    device: torch.device

    def draft(self, work: PassWork, length: int, prices: Prices | None = None) -> Drafts:
        """Compute the work, then draft `length` tokens after each request's next token.

        With `prices`, it may stop once more drafts are not worth them to the requests that are awaited.
        """

    def survey(self, work: PassWork) -> list[list[Candidates]]:
        """Compute the work and each next token, and say what may follow each of them but the first."""

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy the first KV block of each pair to the second."""
