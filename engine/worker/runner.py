"""The model runner of every target: vLLM's, with timing, exact verification, lookups and trimmed proposals.

Relies on the order in which vLLM runs a step, which is also the order of the methods here:

1. `execute_model` adds the new requests, calls `prepare_inputs`, and runs the target's forward pass.
2. `sample_tokens` calls `sample`, which verifies the last proposals, then `postprocess_sampled`, and then
   the speculator, which drafts the next ones.
"""

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from foredraft.cluster.engine_settings import DrafterSkips, EngineSettings, Trimming
from foredraft.cluster.placement.memory import MOST_LOOKUP_TOKENS
from foredraft.drafters.hosting.confidence import ConfidentSpeculator, StoppingSpeculator, can_stop_early
from foredraft.drafters.hosting.padding import SafelyPaddedSpeculator
from foredraft.drafters.hosting.subclassing import rebuild_speculator
from foredraft.drafters.wire.steps import EMPTY
from foredraft.engine.marks import marks_of
from foredraft.engine.worker.adapters import flatten_embeddings
from foredraft.engine.worker.catching_up import CatchingUpSpeculator
from foredraft.engine.worker.composing import ComposedVerification, ComposingSpeculator
from foredraft.engine.worker.proposer import Proposer
from foredraft.engine.worker.remote import RemoteSpeculator
from foredraft.engine.worker.sampling import FeatureSampler
from foredraft.engine.worker.skipping import SkippingSpeculator, StepAwareSpeculator
from foredraft.engine.worker.timing import StepTimer
from foredraft.engine.worker.unpadding import unpadding_subclass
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
        composes = settings.looks_up or settings.trimming is not Trimming.NONE

        self._proposer: Proposer | None = None
        if composes and self.speculator is not None:
            self._keep_contexts_on_device()
            self._proposer = Proposer(settings, self.req_states)
        if self.speculator is not None:
            self._extend_speculator(settings)
        self._remote = self.speculator if isinstance(self.speculator, RemoteSpeculator) else None

        # A proposal may be shorter than its slots, so that a missing draft is neither accepted nor counted.
        # vLLM's verifier and statistics understand an empty slot, but its embedding does not. So the forward
        # pass sees token 0 there, and the verifier gets the true inputs back from this buffer.
        self._has_empty_slots = self._remote is not None or composes or settings.drops_padding
        self._inputs_with_empty_slots = torch.empty_like(self.input_buffers.input_ids)  # [most tokens]

        reports_times = self.is_last_pp_rank and get_tp_group().rank_in_group == 0
        self.timer = StepTimer(device, settings.capture_text) if reports_times else None
        self._feature_sampler = FeatureSampler(device) if settings.learns and reports_times else None
        self._layers_read: list[Tensor] = []  # for the sampler, within a step; each [tokens, width]

    def _keep_contexts_on_device(self) -> None:
        """Move the requests' tokens from the host's memory, since a lookup reads them all in every step.

        If they would take too much from the KV cache they stay, and the GPU reads them over its bus.
        """
        assert self.speculative_config is not None
        is_there = self._on_cpu or self.speculative_config.speculator_config.prefer_dense_token_history
        if not is_there and self.max_num_reqs * self.max_model_len <= MOST_LOOKUP_TOKENS:
            shape = (self.max_num_reqs, self.max_model_len)
            self.req_states.all_token_ids = StagedWriteTensor(shape, dtype=torch.int32, device=self.device)

    def _extend_speculator(self, settings: EngineSettings) -> None:
        """Join vLLM's speculator with the subclasses that this engine needs. The first is the outermost."""
        speculator = self.speculator
        is_model = isinstance(speculator, DraftModelSpeculator)
        subclasses: list[type] = []
        if self._proposer is not None:
            subclasses.append(ComposingSpeculator)
        if isinstance(speculator, StandaloneARSpeculator):
            subclasses.append(CatchingUpSpeculator)
        if is_model and settings.drafter_skips is not DrafterSkips.NOTHING:
            subclasses.append(SkippingSpeculator)
        if isinstance(speculator, StandaloneARSpeculator):
            subclasses.append(SafelyPaddedSpeculator)
        if is_model and settings.trimming is Trimming.ON_HOST:
            if can_stop_early(speculator, self.vllm_config):
                subclasses.append(StoppingSpeculator)
            subclasses.append(ConfidentSpeculator)
        unpadding = unpadding_subclass(speculator)
        if settings.drops_padding and unpadding is not None:
            subclasses.append(unpadding)

        # A stepwise drafter is told each proposal's length. Any other fills all the slots that it has.
        config = self.vllm_config
        if is_model and settings.longest_draft and not isinstance(speculator, AutoRegressiveSpeculator):
            config = _with_slots(config, settings.longest_draft)
        del speculator  # so that its buffers can be freed
        rebuild_speculator(self, subclasses, config)
        if isinstance(self.speculator, CatchingUpSpeculator):
            self.speculator.requests = self.req_states
        if self._proposer is not None:
            assert isinstance(self.speculator, ComposingSpeculator)
            self.speculator.compose_with(self._proposer, settings)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        if self.adaptive_verification is not None and self._proposer is not None:
            self.adaptive_verification = ComposedVerification(
                self._proposer,
                self.req_states,
                self.input_buffers.query_start_loc,
                self.model_state.num_new_sampled_tokens_per_step,
                max_total_logits=get_max_chunk_logits(self.vocab_size),
                copy_admitted_drafts_to_host=self.batch_sharder is not None,
                max_concurrent_batches=self.vllm_config.max_concurrent_batches,
            )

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
        if self._feature_sampler is not None:
            self._feature_sampler.finish_requests(scheduler_output.finished_req_ids)
            self._feature_sampler.add_requests(scheduler_output.scheduled_new_reqs)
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
        if self._feature_sampler is not None and self.execute_model_state is not None:
            self._layers_read = self.execute_model_state.aux_hidden_states or []
        output: AsyncOutput | ModelRunnerOutput | None = super().sample_tokens(grammar_output)
        self._layers_read = []
        if self.timer is not None:
            if self._proposer is not None and self._proposer.latest is not None:
                self.timer.capture_sources(self._proposer.latest)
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
        sampled = super().sample(hidden_states, input_batch, grammar_output)
        if self._feature_sampler is not None:
            _, _, num_rejected = sampled
            self._feature_sampler.sample(input_batch, [*self._layers_read, hidden_states], num_rejected)
        return sampled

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


def _with_slots(vllm_config: VllmConfig, slots: int) -> VllmConfig:
    """A copy of the configuration in which a proposal has this many slots. The two share all else."""
    speculation = copy.copy(vllm_config.speculative_config)
    assert speculation is not None
    speculation.num_speculative_tokens = slots
    narrowed = copy.copy(vllm_config)
    narrowed.speculative_config = speculation
    return narrowed
