"""Verify by drawing each token as plain decoding would, and accepting drafts while they agree.

For greedy drafts this accepts exactly as often as rejection sampling does. But there a seed's output depends
on what was drafted, and so on the proposal length and the drafter's state. Here it is plain decoding's.
Relies on `RejectionSampler` calling `rejection_sample` through its module.
"""

from typing import Any

from torch import Tensor

from foredraft.kernels.verify import match


def verify_by_matching(vllm_config: Any) -> None:
    from vllm.v1.worker.gpu.sample import gumbel
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    def verify(
        logits: Tensor,  # [rows, vocab], after penalties, temperature and truncation
        draft_logits: None,
        inputs: Tensor,  # [rows]
        starts: Tensor,  # [requests + 1]
        positions: Tensor,  # [rows]
        slots: Tensor,
        row_slots: Tensor,  # [rows]
        row_offsets: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        length: int,
        *unused: Any,
        use_fp64: bool = False,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        drawn = gumbel.gumbel_sample(
            logits, row_slots, temperature, seeds, positions, False, False, use_fp64=use_fp64
        )
        return match(drawn, inputs, starts, length)

    speculation = vllm_config.speculative_config
    usual = (speculation.draft_sample_method, speculation.rejection_sample_method) == ("greedy", "standard")
    if usual and vllm_config.watermark_config is None:
        rejection_sampler.rejection_sample = verify
