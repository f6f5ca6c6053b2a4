"""Speculators that say how sure they are of each draft, and that stop once more drafts are not worth a pass.

Relies on vLLM's speculators handing their logits to `_maybe_predict_acceptance`, on DSpark's filling
`draft_token_confidence_probs` whenever `use_confidence_head` is set, and on an autoregressive one making each
later draft in one call of `_decode`.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from foredraft.drafters.wire.steps import EMPTY, UNKNOWN_CONFIDENCE


class ConfidentSpeculator(DraftModelSpeculator):
    """A speculator that fills `draft_token_confidence_probs`, where vLLM's own estimator does not run.

    A draft's confidence is that of DSpark's confidence head, or else the probability that the drafter gave
    it.
    """

    use_confidence_head = False

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.draft_token_confidence_probs.fill_(UNKNOWN_CONFIDENCE)  # some drafters never have logits

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        if isinstance(self, DSparkSpeculator):
            backbone = self.model.get_submodule("model")
            self.use_confidence_head = backbone.confidence_head is not None

    def _maybe_predict_acceptance(self, logits: Tensor, idx_mapping: Tensor, draft_step: Tensor) -> None:
        """Note the confidence of each row of `logits`: one position of each request, or all of them."""
        if self.use_confidence_head:
            return
        confidences = logits.softmax(-1, dtype=torch.float32).amax(-1)  # [rows]
        rows = len(confidences)
        if draft_step.dim() == 0:
            self.draft_token_confidence_probs[:rows].scatter_(
                1, draft_step.long().expand(rows, 1), confidences[:, None]
            )
        else:
            self.draft_token_confidence_probs.view(-1)[:rows] = confidences


class _EnoughDraftsError(Exception):
    """Leaves vLLM's loop over the drafter's passes."""


class StoppingSpeculator(AutoRegressiveSpeculator):
    """A speculator on a CPU that may end a proposal after any pass. The slots that are left are `EMPTY`."""

    # Given the number of drafts so far, whether to make one more. The caller sets it for each proposal.
    goes_on: Callable[[int], bool] | None = None
    _drafts_made = 0

    def propose(self, *args: Any, **kwargs: Any) -> Tensor:  # [requests, length]
        self._drafts_made = 1
        # `super()` is the speculator that vLLM chose. See `subclassing.py`.
        drafts = super().propose(*args, **kwargs).clone()  # type: ignore[safe-super]
        drafts[:, self._drafts_made :] = EMPTY
        return drafts

    def _run_multi_step_decode(self, *args: Any, **kwargs: Any) -> None:
        if self.goes_on is None or self.goes_on(1):
            super()._run_multi_step_decode(*args, **kwargs)

    def _multi_step_decode(self, *args: Any, **kwargs: Any) -> None:
        with suppress(_EnoughDraftsError):
            super()._multi_step_decode(*args, **kwargs)

    def _decode(self, *args: Any, **kwargs: Any) -> None:
        super()._decode(*args, **kwargs)  # type: ignore[safe-super]
        self._drafts_made += 1
        if self.goes_on is not None and not self.goes_on(self._drafts_made):
            raise _EnoughDraftsError


def can_stop_early(speculator: object, vllm_config: VllmConfig) -> bool:
    """Whether a speculator drafts a token a pass, and each can be read without holding up a device."""
    is_stepwise = isinstance(speculator, AutoRegressiveSpeculator)
    has_graphs = vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    return is_stepwise and vllm_config.device_config.device_type == "cpu" and not has_graphs
