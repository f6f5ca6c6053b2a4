"""What the drafter's bookkeeping asks of its model."""

from collections.abc import Sequence
from typing import Protocol

import torch

from foredraft.cluster.policies.overlap import Candidates
from foredraft.drafters.service.state import Capacity, DraftRequest
from foredraft.drafters.wire.drafts import Drafts

Work = Sequence[tuple[DraftRequest, int]]  # each request, and how much of its backlog the pass takes


class Model(Protocol):
    capacity: Capacity
    device: torch.device

    def draft(self, work: Work, length: int) -> Drafts:
        """Compute the work, then draft `length` tokens after each request's next token."""

    def survey(self, work: Work) -> list[list[Candidates]]:
        """Compute the work and each next token, and say what may follow each of them but the first."""

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        """From the first block of each pair to the second."""
