"""The `ngram` and `suffix` speculators, with empty slots where they would pad a proposal that has no match.

Relies on `suffix` counting its true drafts in `num_valid`, and on `ngram` leaving its matches in `scratch`.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from foredraft.drafters.wire.steps import EMPTY


class UnpaddedSuffix(SuffixSpeculator):
    """A `suffix` speculator whose proposal ends with its match's continuation."""

    def propose(self, *args: Any, **kwargs: Any) -> Tensor:  # [requests, length]
        drafts: Tensor = super().propose(*args, **kwargs)
        positions = torch.arange(drafts.shape[1], device=drafts.device)
        return drafts.masked_fill(positions >= self.num_valid[: len(drafts), None], EMPTY)


class UnpaddedNgram(NgramGPUSpeculator):
    """An `ngram` speculator that proposes nothing for a request without a match."""

    def propose(self, *args: Any, **kwargs: Any) -> Tensor:  # [requests, length]
        drafts: Tensor = super().propose(*args, **kwargs)
        best_matches = self.scratch[: len(drafts)].amax(dim=1, keepdim=True)  # [requests, 1]
        return drafts.masked_fill(best_matches == 0, EMPTY)


def unpadding_subclass(speculator: object) -> type | None:
    """The subclass above that suits this speculator, if either does."""
    if isinstance(speculator, SuffixSpeculator):
        return UnpaddedSuffix
    if isinstance(speculator, NgramGPUSpeculator):
        return UnpaddedNgram
    return None
