"""The model runner of every target: vLLM's, with timing, exact verification and proposals of any length.

Relies on the order in which vLLM runs a step, which is also the order of the methods here:

1. `execute_model` adds the new requests, calls `prepare_inputs`, and runs the target's forward pass.
2. `sample_tokens` calls `sample`, which verifies the last proposals, then `postprocess_sampled`, and then
   the speculator, which drafts the next ones.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from foredraft.cluster.engine_settings import DrafterSkips, EngineSettings
from foredraft.drafters.hosting.confidence import ShorteningSpeculator
from foredraft.drafters.hosting.padding import SafelyPaddedSpeculator
from foredraft.drafters.hosting.subclassing import rebuild_speculator
from foredraft.drafters.wire.steps import EMPTY
from foredraft.engine.marks import marks_of
from foredraft.engine.worker.adapters import flatten_embeddings
from foredraft.engine.worker.remote import RemoteSpeculator
from foredraft.engine.worker.skipping import SkippingSpeculator, StepAwareSpeculator
from foredraft.engine.worker.timing import StepTimer
from foredraft.engine.worker.verifier import MatchingSampler, can_verify_by_matching

if TYPE_CHECKING:
    from vllm.sequence import IntermediateTensors
    from vllm.v1.worker.gpu.async_utils import AsyncOutput
    from vllm.v1.worker.gpu.sample.output import SamplerOutput


class TargetRunner(GPUModelRunner):
    """The runner of a Target replica, on each of its ranks."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        settings = EngineSettings.of(vllm_config)
        self._on_cpu = device.type == "cpu"
        # On a GPU, vLLM's adaptive verification shortens the proposals instead.
        shortens_proposals = self._on_cpu and settings.uses_confidence_head

        self._remote: RemoteSpeculator | None = None
        if isinstance(self.speculator, RemoteSpeculator):
            self._remote = self.speculator
        elif self.speculator is not None:
            self._extend_colocated_speculator(settings.drafter_skips, shortens_proposals)

        # A proposal may be shorter than its slots, so that a missing draft is neither accepted nor counted.
        # vLLM's verifier and statistics understand an empty slot, but its embedding does not. So the forward
        # pass sees token 0 there, and the verifier gets the true inputs back from this buffer.
        self._has_empty_slots = self._remote is not None or shortens_proposals
        self._inputs_with_empty_slots = torch.empty_like(self.input_buffers.input_ids)  # [most tokens]

        reports_times = self.is_last_pp_rank and get_tp_group().rank_in_group == 0
        self.timer = StepTimer(device, settings.capture_text) if reports_times else None

    def _extend_colocated_speculator(self, drafter_skips: DrafterSkips, shortens_proposals: bool) -> None:
        subclasses: list[type] = []
        if isinstance(self.speculator, StandaloneARSpeculator):
            subclasses.append(SafelyPaddedSpeculator)
        if drafter_skips is not DrafterSkips.NOTHING:
            subclasses.append(SkippingSpeculator)
        if shortens_proposals:
            subclasses.append(ShorteningSpeculator)
        rebuild_speculator(self, subclasses)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self._remote is not None:
            self._remote.start()
        if can_verify_by_matching(self.vllm_config, self.rejection_sampler):
            assert self.sampler is not None
            assert self.speculative_config is not None
            self.rejection_sampler = MatchingSampler(self.sampler, self.speculative_config, self.device)

    def load_lora_model(self, model: nn.Module, vllm_config: VllmConfig, device: torch.device) -> nn.Module:
        model = super().load_lora_model(model, vllm_config, device)
        flatten_embeddings(model)
        return model

    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> "ModelRunnerOutput | IntermediateTensors | None":
        marks = marks_of(scheduler_output)
        if isinstance(self.speculator, StepAwareSpeculator):
            self.speculator.marks = marks
        if self.timer is not None:
            self.timer.begin_step(None if marks is None else marks.number)
        return super().execute_model(scheduler_output, *args, **kwargs)

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> InputBatch:
        if self._remote is not None:
            self._remote.send_prompts()
        batch = super().prepare_inputs(*args, **kwargs)
        if self._has_empty_slots:
            self._inputs_with_empty_slots[: len(batch.input_ids)] = batch.input_ids
            batch.input_ids.clamp_(min=0)
        return batch

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> "AsyncOutput | ModelRunnerOutput | None":
        output: AsyncOutput | ModelRunnerOutput | None = super().sample_tokens(grammar_output)
        if self.timer is not None:
            self.timer.end_step(None if self._remote is None else self._remote.last_exchange)
        return output

    def sample(
        self,
        hidden_states: Tensor,  # [tokens, width]
        input_batch: InputBatch,
        grammar_output: GrammarOutput | None,
    ) -> tuple["SamplerOutput", Tensor, Tensor]:
        if self._has_empty_slots:
            input_batch.input_ids.copy_(self._inputs_with_empty_slots[: len(input_batch.input_ids)])
        if self.timer is not None and self.speculator is not None:
            self.timer.capture_proposals(input_batch)
        return super().sample(hidden_states, input_batch, grammar_output)

    def postprocess_sampled(self, *args: Any, **kwargs: Any) -> None:
        super().postprocess_sampled(*args, **kwargs)
        if self.timer is not None and self.speculator is not None:
            self.timer.begin_drafting()

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """The drafts for the synchronous scheduler. On a CPU, each proposal is cut to its true length.

        Empty slots are then not even computed. On a GPU, reading the lengths would wait for the device.
        """
        drafts = super().take_draft_token_ids()
        if drafts is None or not (self._has_empty_slots and self._on_cpu):
            return drafts
        lengths = (self.req_states.draft_tokens != EMPTY).sum(1).tolist()  # [most requests]
        for request_id, tokens in zip(drafts.req_ids, drafts.draft_token_ids, strict=True):
            index = self.req_states.req_id_to_index.get(request_id)
            if index is not None:
                del tokens[lengths[index] :]
        return drafts
