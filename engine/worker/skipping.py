"""Speculators that the runner tells about each step, so that they can skip one."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from foredraft.drafters.wire.steps import EMPTY
from foredraft.engine.marks import StepMarks


class StepAwareSpeculator(BaseSpeculator):
    """A speculator that the runner gives the scheduler's marks before each step. Every rank gets the same."""

    marks: StepMarks | None = None  # None in vLLM's warm-up


class SkippingSpeculator(StepAwareSpeculator):
    """A colocated speculator that does no work in a step that the drafter skips."""

    # This class is joined with the speculator that vLLM chose, which sets these and is its `super()`.
    device: torch.device
    num_speculative_steps: int

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Tensor:  # [requests, length]
        if self.marks is not None and self.marks.skips_drafter:
            return torch.full((input_batch.num_reqs, self.num_speculative_steps), EMPTY, device=self.device)
        return super().propose(input_batch, *args, **kwargs)  # type: ignore[safe-super]
