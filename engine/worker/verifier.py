"""Verify by drawing each token as plain decoding would, and accepting drafts while they agree.

For greedy drafts this accepts exactly as often as rejection sampling does. But under rejection sampling a
seed's output depends on what was drafted, and so on the proposal length and the drafter's state. Here it is
the output of plain decoding.

Relies on `RejectionSampler` leaving the decision to `_verify`, which it calls with positional arguments.
"""

import numpy as np
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from foredraft.kernels.gpu.verify import match


def can_verify_by_matching(vllm_config: VllmConfig, sampler: RejectionSampler | None) -> bool:
    """Whether a `MatchingSampler` may replace `sampler`.

    It may not where the operator, or the model, has asked for another way to verify.
    """
    if type(sampler) is not RejectionSampler or vllm_config.watermark_config is not None:
        return False
    speculation = vllm_config.speculative_config
    assert speculation is not None
    return speculation.draft_sample_method == "greedy" and speculation.rejection_sample_method == "standard"


class MatchingSampler(RejectionSampler):
    """A verifier that accepts a draft if it is the very token that the target draws at its position."""

    def _verify(
        self,
        logits: Tensor,  # [rows, vocab]
        draft_logits: object,  # greedy drafts have none
        inputs: Tensor,  # [rows]: each request's last token, then its drafts
        positions: Tensor,  # [rows]
        starts: Tensor,  # [requests + 1]: the first row of each request
        slots: Tensor,  # [requests]: where the runner keeps each request's state
        host_slots: np.ndarray,  # [requests]: the same, on the host
        row_slots: Tensor,  # [rows]: the slot of each row's request
        row_offsets: Tensor,  # [rows]: each row's place among those of its request
        longest_contexts: np.ndarray,  # [requests]: an upper bound on each request's length
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits as they were sampled from, each request's tokens, and how many it commits.

        Their shapes are [rows, vocab], [requests, longest proposal + 1] and [requests].
        """
        processed_logits = self.sampler.apply_sampling_params(
            logits, row_slots, slots, host_slots, positions, inputs, row_offsets, longest_contexts
        )
        drawn = self._draw(processed_logits, inputs, positions, row_slots)
        tokens, counts = match(drawn, inputs, starts, self.num_speculative_steps)
        replay = self.sampler.trace_replay_state
        if replay is not None:
            replay.apply_trace_to_verified(tokens, counts, inputs, starts, slots)
        return processed_logits, tokens, counts

    def _draw(self, logits: Tensor, inputs: Tensor, positions: Tensor, row_slots: Tensor) -> Tensor:  # [rows]
        """Draw the token that follows each row, with the noise that plain decoding has at that position."""
        states = self.sampler.sampling_states
        return gumbel.gumbel_sample(
            logits,
            row_slots,
            states.temperature.gpu,
            states.seeds.gpu,
            positions,
            apply_temperature=False,
            is_drafting=False,
            use_fp64=self.sampler.use_fp64_gumbel,
        )
