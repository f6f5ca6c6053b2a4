"""Speculators that the runner tells about each step, so that they can sit one out."""

from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from foredraft.drafters.wire.steps import EMPTY


class StepKind(Enum):
    WARM_UP = auto()  # made up by vLLM, to profile, compile or size its cache
    DRAFTING = auto()
    RESTING = auto()  # nothing has been proposed for a while, so the drafter is left out

    @classmethod
    def of(cls, scheduled: SchedulerOutput) -> "StepKind":
        """Only our scheduler numbers a step, and every rank gets the same marks."""
        if not hasattr(scheduled, "foredraft_step"):
            return cls.WARM_UP
        return cls.RESTING if scheduled.foredraft_rest else cls.DRAFTING


class StepAwareSpeculator(BaseSpeculator):
    """A speculator whose `step_kind` the runner sets before each step."""

    step_kind = StepKind.WARM_UP


class RestingSpeculator(StepAwareSpeculator):
    """A colocated speculator that does no work in a resting step."""

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Tensor:
        if self.step_kind is StepKind.RESTING:
            return torch.full((input_batch.num_reqs, self.num_speculative_steps), EMPTY, device=self.device)
        drafts: Tensor = super().propose(input_batch, *args, **kwargs)
        return drafts
