"""Verify by drawing each token as plain decoding would, and accepting drafts while they agree.

For greedy drafts this accepts exactly as often as rejection sampling does. But there a seed's output depends
on what was drafted, and so on the proposal length and the drafter's state. Here it is plain decoding's.
Relies on `RejectionSampler` leaving the decision to `_verify`.
"""

import numpy as np
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from foredraft.kernels.gpu.verify import match


def can_verify_by_matching(vllm_config: VllmConfig, sampler: RejectionSampler | None) -> bool:
    """Not where the operator, or the model, has asked for another way to verify."""
    if type(sampler) is not RejectionSampler or vllm_config.watermark_config is not None:
        return False
    speculation = vllm_config.speculative_config
    return (speculation.draft_sample_method, speculation.rejection_sample_method) == ("greedy", "standard")


class MatchingSampler(RejectionSampler):
    def _verify(
        self,
        logits: Tensor,  # [rows, vocab]
        draft_logits: None,
        inputs: Tensor,  # [rows]: each request's last token, then its drafts
        positions: Tensor,  # [rows]
        starts: Tensor,  # [requests + 1]
        slots: Tensor,  # [requests]
        host_slots: np.ndarray,
        row_slots: Tensor,  # [rows]
        row_offsets: Tensor,  # [rows]
        longest_contexts: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The logits as they were sampled from, each request's tokens, and how many of those it commits."""
        sampler = self.sampler
        processed = sampler.apply_sampling_params(
            logits, row_slots, slots, host_slots, positions, inputs, row_offsets, longest_contexts
        )
        tokens, counts = match(
            self._draw(processed, inputs, positions, row_slots), inputs, starts, self.num_speculative_steps
        )
        if sampler.trace_replay_state is not None:
            sampler.trace_replay_state.apply_trace_to_verified(tokens, counts, inputs, starts, slots)
        return processed, tokens, counts

    def _draw(self, logits: Tensor, inputs: Tensor, positions: Tensor, row_slots: Tensor) -> Tensor:
        """The token that follows each row."""
        states = self.sampler.sampling_states
        temperatures, seeds, use_fp64 = states.temperature.gpu, states.seeds.gpu, self.sampler.use_fp64_gumbel
        drawn: Tensor = gumbel.gumbel_sample(
            logits, row_slots, temperatures, seeds, positions, False, False, use_fp64=use_fp64
        )
        return drawn
