"""The model runner of every target: vLLM's, with timing, exact verification and proposals of any length.

Relies on the order of a step: `execute_model` adds requests and then calls `prepare_inputs`, and
`sample_tokens` calls `sample`, `postprocess_sampled` and then the speculator.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from foredraft.drafters.hosting.confidence import TrimmingSpeculator
from foredraft.drafters.hosting.padding import SafelyPaddedSpeculator
from foredraft.drafters.hosting.subclassing import rebuild_speculator
from foredraft.drafters.wire.steps import EMPTY
from foredraft.engine.worker.idle import RestingSpeculator, StepAwareSpeculator, StepKind
from foredraft.engine.worker.remote import RemoteSpeculator
from foredraft.engine.worker.timing import StepTimer
from foredraft.engine.worker.verifier import MatchingSampler, can_verify_by_matching


class TargetRunner(GPUModelRunner):
    """The runner of a Target replica, on each of its ranks."""

    rejection_sampler: RejectionSampler | None

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        settings = vllm_config.additional_config["foredraft"]
        self._on_cpu = device.type == "cpu"
        self._remote = self.speculator if isinstance(self.speculator, RemoteSpeculator) else None
        trims = self._on_cpu and settings["confidence"]
        if self.speculator is not None and self._remote is None:
            subclasses: list[type] = []
            if isinstance(self.speculator, StandaloneARSpeculator):
                subclasses.append(SafelyPaddedSpeculator)
            if settings["rests"] != "never":
                subclasses.append(RestingSpeculator)
            if trims:
                subclasses.append(TrimmingSpeculator)
            rebuild_speculator(self, subclasses)

        # A proposal may be shorter than its slots, so that a missing draft is neither accepted nor counted.
        # vLLM's verifier and statistics understand an empty slot, but its embedding does not.
        self._has_empty_slots = self._remote is not None or trims
        self._inputs_with_empty_slots = torch.empty_like(self.input_buffers.input_ids)

        reports = self.is_last_pp_rank and get_tp_group().rank_in_group == 0
        self._timer = StepTimer(device, settings["capture_text"]) if reports else None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self._remote is not None:
            self._remote.start()
        if can_verify_by_matching(self.vllm_config, self.rejection_sampler):
            self.rejection_sampler = MatchingSampler(self.sampler, self.speculative_config, self.device)

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.speculator, StepAwareSpeculator):
            self.speculator.step_kind = StepKind.of(scheduler_output)
        if self._timer is not None:
            self._timer.begin(getattr(scheduler_output, "foredraft_step", None))
        return super().execute_model(scheduler_output, *args, **kwargs)

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> InputBatch:
        if self._remote is not None:
            self._remote.send_prompts()
        batch = super().prepare_inputs(*args, **kwargs)
        if self._has_empty_slots:
            self._inputs_with_empty_slots[: len(batch.input_ids)] = batch.input_ids
            batch.input_ids.clamp_(min=0)
        return batch

    def sample(self, hidden_states: Tensor, input_batch: InputBatch, *args: Any) -> Any:
        if self._has_empty_slots:
            input_batch.input_ids.copy_(self._inputs_with_empty_slots[: len(input_batch.input_ids)])
        if self._timer is not None and self.speculator is not None:
            self._timer.note_proposals(input_batch)
        return super().sample(hidden_states, input_batch, *args)

    def postprocess_sampled(self, *args: Any, **kwargs: Any) -> None:
        super().postprocess_sampled(*args, **kwargs)
        if self._timer is not None and self.speculator is not None:
            self._timer.mark()  # verifying ends, and drafting begins

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        output = super().sample_tokens(*args, **kwargs)
        if self._timer is not None:
            self._timer.end(self._remote.last_exchange if self._remote else None)
        return output

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """On a CPU, tell the synchronous scheduler each proposal's true length, so that empty slots are not
        even computed. On a GPU, reading the drafts would wait for the device."""
        drafts = super().take_draft_token_ids()
        if drafts and self._has_empty_slots and self._on_cpu:
            lengths = (self.req_states.draft_tokens != EMPTY).sum(1).tolist()
            for name, tokens in zip(drafts.req_ids, drafts.draft_token_ids, strict=True):
                slot = self.req_states.req_id_to_index.get(name)
                if slot is not None:
                    del tokens[lengths[slot] :]
        return drafts
