"""DSpark's confidence head, outside vLLM's adaptive verification, which needs a GPU's graphs.

Relies on its speculator filling `draft_token_confidence_probs` whenever `use_confidence_head` is set.
"""

from typing import Any

from torch import Tensor, nn
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from foredraft.drafters.wire.steps import EMPTY

_WORTH_VERIFYING = 0.2  # the chance of acceptance that pays for one more row on a CPU


def drop_unlikely(drafts: Tensor, confidences: Tensor) -> Tensor:
    """The drafts [requests, length], without those that are too unlikely to be accepted."""
    survival = confidences[: len(drafts)].cumprod(1)
    return drafts.masked_fill(survival < _WORTH_VERIFYING, EMPTY)


class ConfidentSpeculator(DraftModelSpeculator):
    """A DSpark speculator that runs its confidence head, if it has one."""

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        self.use_confidence_head = self.model.model.confidence_head is not None


class TrimmingSpeculator(ConfidentSpeculator):
    """A DSpark speculator that shortens each proposal by its confidence."""

    def propose(self, *args: Any, **kwargs: Any) -> Tensor:
        drafts = super().propose(*args, **kwargs)
        return drop_unlikely(drafts, self.draft_token_confidence_probs)
