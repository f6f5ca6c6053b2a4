"""The model runner and the speculators of a Drafter replica, whose target is absent.

Relies on `capture_model` capturing the target's graphs through `cudagraph_manager` and the drafter's through
the speculator, and on the runner sampling only in `sample` and `_dummy_sampler_run`.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from foredraft.cluster.engine_settings import DisaggregatedSettings
from foredraft.cluster.placement.memory import DRIVER_BYTES
from foredraft.drafters.hosting.confidence import ConfidentSpeculator, StoppingSpeculator, can_stop_early
from foredraft.drafters.hosting.padding import SafelyPaddedSpeculator
from foredraft.drafters.hosting.subclassing import rebuild_runner, rebuild_speculator
from foredraft.drafters.hosting.vllm_types import draft_model_of, dtype_of

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


class LoneSpeculator(DraftModelSpeculator):
    """A speculator that builds all of its own attention metadata, since no target builds any."""

    can_reuse_target_attn_metadata = False


class LoneBlockSpeculator(DFlashSpeculator):
    """A DFlash or DSpark speculator whose features arrive combined, and whose layers share one cache."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self._aux_staging = None  # else its graphs would combine the features again

    def _run_model(
        self, num_tokens: int, attn_metadata: dict[str, Any] | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Run the drafter, with each layer's attention causal or not as its checkpoint says.

        vLLM keeps causality for each KV cache group, and here sliding and full layers are in one group.
        """
        model = draft_model_of(self)
        causal_by_layer = model.get_draft_attn_causal() if hasattr(model, "get_draft_attn_causal") else ()
        layers_differ = len(set(causal_by_layer)) > 1
        if attn_metadata and layers_differ:
            attn_metadata = dict(attn_metadata)
            for layer, is_causal in zip(model.get_draft_kv_cache_layer_names(), causal_by_layer, strict=True):
                attn_metadata[layer] = replace(attn_metadata[layer], causal=is_causal)
        return super()._run_model(num_tokens, attn_metadata, *args, **kwargs)


class SurveyingSpeculator(StandaloneARSpeculator):
    """A draft model's speculator that keeps the hidden states of its latest pass, for overlap."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        # A fixed buffer, so that a captured graph fills it too.
        self.latest_hidden_states = torch.zeros(  # [most rows, width]
            len(self.expanded_input_ids),
            self.hidden_size,
            dtype=dtype_of(vllm_config.model_config),
            device=device,
        )

    def _run_model(self, *args: Any, **kwargs: Any) -> Tensor:  # [rows, width]
        hidden_states = super()._run_model(*args, **kwargs)
        self.latest_hidden_states[: len(hidden_states)] = hidden_states
        return hidden_states


class _NoTargetGraphs(ModelCudaGraphManager):
    """A manager of the target's graphs that captures none.

    It still says that graphs are wanted, so that the runner goes on to capture the speculator's.
    """

    def capture(self, *args: Any, **kwargs: Any) -> None:
        pass


class DrafterRunner(GPUModelRunner):
    """A model runner that spends no graphs and no logits on its absent target."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        settings = DisaggregatedSettings.of(vllm_config)
        self._extend_speculator(settings)
        if device.type == "cuda" and settings.gpu_share < 1:
            # Else PyTorch's allocator would keep freed blocks until the whole GPU was full.
            gpu_bytes = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(settings.gpu_share - DRIVER_BYTES / gpu_bytes, device)

    def _extend_speculator(self, settings: DisaggregatedSettings) -> None:
        subclasses: list[type] = [LoneSpeculator]
        if isinstance(self.speculator, DFlashSpeculator):
            subclasses.append(LoneBlockSpeculator)
        if isinstance(self.speculator, StandaloneARSpeculator):
            subclasses.append(SafelyPaddedSpeculator)
        if settings.overlap:
            subclasses.append(SurveyingSpeculator)
        if settings.uses_confidence:
            if can_stop_early(self.speculator, self.vllm_config):
                subclasses.append(StoppingSpeculator)
            subclasses.append(ConfidentSpeculator)
        rebuild_speculator(self, subclasses)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        mode = self.compilation_config.cudagraph_mode
        query_lengths = self.vllm_config.get_decode_cudagraph_query_lens(self.decode_query_len)
        self.cudagraph_manager = _NoTargetGraphs(self.vllm_config, self.device, mode, query_lengths)

    def profile_cudagraph_memory(self) -> int:
        """Return 0, since vLLM estimates this memory from the target's graphs, of which there are none."""
        return 0

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: object
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        """Give each request token 0. Only vLLM's warm-up samples."""
        requests = input_batch.num_reqs
        num_sampled, num_rejected = get_num_sampled_and_rejected(  # each [requests]
            torch.ones(requests, dtype=torch.int32, device=self.device),
            input_batch.seq_lens,
            input_batch.cu_num_logits,
            input_batch.idx_mapping,
            self.req_states.prefill_len.gpu,
        )
        output = SamplerOutput(
            sampled_token_ids=torch.zeros(requests, 1, dtype=torch.int64, device=self.device),
            logprobs_tensors=None,
            num_nans=None,
            num_sampled=num_sampled,
            num_rejected=num_rejected,
        )
        return output, num_sampled, num_rejected

    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        pass


class DrafterExtension:
    """A base that vLLM adds to the worker class of a Drafter replica."""

    def init_worker_extension(self) -> None:
        """Replace vLLM's model runner with ours. vLLM calls this before it loads the model."""
        rebuild_runner(cast("Worker", self), DrafterRunner)
