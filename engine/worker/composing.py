"""Put a `Proposer` between a speculator and the runner, and between it and vLLM's adaptive verification.

Relies on the runner building its adaptive verification if the speculator has `enable_adaptive_verification`,
and on that learning each proposal's chances only through `record_confidences`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager

from foredraft.cluster.engine_settings import EngineSettings, Trimming
from foredraft.drafters.hosting.confidence import StoppingSpeculator
from foredraft.engine.worker.proposer import Composition, Proposer
from foredraft.engine.worker.remote import RemoteSpeculator
from foredraft.engine.worker.skipping import StepAwareSpeculator
from foredraft.kernels.gpu.merge import Offer
from foredraft.kernels.gpu.tally import LOOKUP


class ComposingSpeculator(StepAwareSpeculator):
    """A speculator whose drafts are one of two sources of its proposals. Call `compose_with` first.

    This class is joined with the speculator that vLLM chose, which is its `super()`.
    """

    draft_token_confidence_probs: Tensor | None = None  # the runner reads it, and `ngram` has none

    def compose_with(self, proposer: Proposer, settings: EngineSettings) -> None:
        self._proposer = proposer
        self._longest_draft = settings.longest_draft or proposer.tally.width
        self.enable_adaptive_verification = settings.trimming is Trimming.ON_DEVICE
        self._has_confidences = settings.uses_confidence

    def reset_state(self) -> None:
        super().reset_state()
        self._proposer.tally.clear()

    def observe_verification(self, idx_mapping: Tensor, num_sampled: Tensor, num_rejected: Tensor) -> None:
        """Keep the lookup's rounds from vLLM's estimator, which would take them for the drafter's."""
        if getattr(self, "acceptance_estimator", None) is None:
            return
        was_copied = self._proposer.tally.sources[idx_mapping] == LOOKUP  # [requests]
        super().observe_verification(  # type: ignore[misc]
            idx_mapping, num_sampled.masked_fill(was_copied, 0), num_rejected.masked_fill(was_copied, 0)
        )

    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, Tensor],
        last_hidden_states: Tensor,  # [tokens, width]
        aux_hidden_states: list[Tensor] | None,  # each [tokens, width]
        num_sampled: Tensor,  # [requests]
        *args: Any,
        num_speculative_tokens: int | None = None,
        **kwargs: Any,
    ) -> Tensor:  # [requests, slots]
        """Return the step's proposals, of at most `num_speculative_tokens`."""
        step_args = (input_batch, attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states)
        propose: Callable[..., Tensor] = super().propose  # type: ignore[safe-super]
        draft = partial(propose, *step_args, num_sampled, *args, **kwargs)
        if num_speculative_tokens is None:  # one of vLLM's dummy runs, whose requests have no tokens
            return draft(num_speculative_tokens=self._longest_draft)

        marks = self.marks
        length = min(num_speculative_tokens, self._longest_draft) if marks is None else marks.draft_length
        prices = None if marks is None else marks.prices
        step = self._proposer.start(input_batch, num_sampled, num_speculative_tokens, prices)
        if isinstance(self, StoppingSpeculator):
            self.goes_on = partial(self._is_worth_another_pass, step, length) if prices else None
        elif prices and length > 1 and isinstance(self, RemoteSpeculator) and not self.drafts_ahead:
            length = 1 if self._proposer.lookup_serves_batch(step, length) else length

        drafts = draft(num_speculative_tokens=length)
        confidences = self.draft_token_confidence_probs if self._has_confidences else None
        return self._proposer.finish(step, Offer(drafts, length, confidences))

    def _is_worth_another_pass(self, step: Composition, length: int, drafts_made: int) -> bool:
        assert isinstance(self, StoppingSpeculator)
        if drafts_made >= length:
            return False
        so_far = Offer(self.draft_tokens[: len(step.matches)], drafts_made, self.draft_token_confidence_probs)
        return self._proposer.is_worth_another_pass(step, so_far, length)


class ComposedVerification(AdaptiveVerificationManager):
    """vLLM's adaptive verification, on the chances of the proposals that were chosen."""

    def __init__(self, proposer: Proposer, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._proposer = proposer

    def record_confidences(self, confidence_probs: Tensor, input_batch: InputBatch) -> None:
        # A step's budget goes by an earlier step's chances, so a plain step must not leave zeros behind.
        chances = self._proposer.chances
        if chances is not None:
            super().record_confidences(chances, input_batch)
