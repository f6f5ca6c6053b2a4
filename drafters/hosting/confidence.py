"""Shorten DSpark's proposals by its confidence head, where vLLM's adaptive verification cannot run.

That needs a GPU's graphs. Relies on DSpark's speculator filling `draft_token_confidence_probs` whenever
`use_confidence_head` is set.
"""

from typing import Any

from torch import Tensor, nn
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from foredraft.drafters.wire.steps import EMPTY

_WORTH_VERIFYING = 0.2  # the chance of acceptance that pays for one more row on a CPU


def drop_unlikely(
    drafts: Tensor,  # [requests, length]
    confidences: Tensor,  # [at least requests, length]: each draft's chance, if those before it are accepted
) -> Tensor:  # [requests, length]
    """The drafts, with `EMPTY` in place of those that are too unlikely to be accepted."""
    chance_of_acceptance = confidences[: len(drafts)].cumprod(1)
    return drafts.masked_fill(chance_of_acceptance < _WORTH_VERIFYING, EMPTY)


class ConfidentSpeculator(DraftModelSpeculator):
    """A DSpark speculator that runs its confidence head, if it has one."""

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        backbone = self.model.get_submodule("model")
        self.use_confidence_head = backbone.confidence_head is not None


class ShorteningSpeculator(ConfidentSpeculator):
    """A DSpark speculator that shortens each proposal by its confidence."""

    def propose(self, *args: Any, **kwargs: Any) -> Tensor:  # [requests, length]
        # `super()` is the speculator that vLLM chose. See `subclassing.py`.
        drafts = super().propose(*args, **kwargs)  # type: ignore[safe-super]
        return drop_unlikely(drafts, self.draft_token_confidence_probs)
