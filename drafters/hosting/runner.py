"""The model runner and the speculators of a Drafter replica, whose target is absent.

Relies on `capture_model` capturing the target's graphs through `cudagraph_manager` and the drafter's through
the speculator, and on the runner sampling only in `sample` and `_dummy_sampler_run`.
"""

from dataclasses import replace
from typing import Any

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

from foredraft.cluster.placement.memory import DRIVER_BYTES
from foredraft.drafters.hosting.confidence import ConfidentSpeculator
from foredraft.drafters.hosting.padding import SafelyPaddedSpeculator
from foredraft.drafters.hosting.subclassing import rebuild_runner, rebuild_speculator


class LoneSpeculator(DraftModelSpeculator):
    """A speculator that builds all of its own attention metadata, since no target builds any."""

    can_reuse_target_attn_metadata = False


class LoneBlockSpeculator(DFlashSpeculator):
    """A DFlash or DSpark speculator whose features arrive combined, and whose layers share one cache."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self._aux_staging = None  # else its graphs would combine the features again

    def _run_model(self, rows: int, metadata: dict[str, Any] | None, *args: Any, **kwargs: Any) -> Any:
        """vLLM keeps causality for each KV cache group, and here sliding and full layers are in one."""
        model = self.model
        causal = model.get_draft_attn_causal() if hasattr(model, "get_draft_attn_causal") else ()
        if metadata and len(set(causal)) > 1:
            metadata = dict(metadata)
            for name, is_causal in zip(model.get_draft_kv_cache_layer_names(), causal, strict=True):
                metadata[name] = replace(metadata[name], causal=is_causal)
        return super()._run_model(rows, metadata, *args, **kwargs)


class SurveyingSpeculator(StandaloneARSpeculator):
    """A draft model's speculator that keeps the hidden states of its latest pass, for overlap."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        # A fixed buffer, so that a captured graph fills it too.
        self.latest = torch.zeros(
            len(self.expanded_input_ids), self.hidden_size, dtype=self.dtype, device=device
        )

    def _run_model(self, *args: Any, **kwargs: Any) -> Tensor:
        hidden_states: Tensor = super()._run_model(*args, **kwargs)
        self.latest[: len(hidden_states)] = hidden_states
        return hidden_states


class _NoTargetGraphs(ModelCudaGraphManager):
    """Still says that graphs are wanted, so that the runner goes on to capture the speculator's."""

    def capture(self, *args: Any, **kwargs: Any) -> None:
        pass


class DrafterRunner(GPUModelRunner):
    """A model runner that spends no graphs and no logits on its absent target."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        settings = vllm_config.additional_config["foredraft"]
        subclasses: list[type] = []
        if isinstance(self.speculator, DFlashSpeculator):
            subclasses.append(LoneBlockSpeculator)
        if isinstance(self.speculator, StandaloneARSpeculator):
            subclasses.append(SafelyPaddedSpeculator)
        if settings["overlap"]:
            subclasses.append(SurveyingSpeculator)
        if settings["confidence"]:
            subclasses.append(ConfidentSpeculator)
        rebuild_speculator(self, [LoneSpeculator, *subclasses])
        if device.type == "cuda" and settings["gpu_share"] < 1:
            # Else PyTorch's allocator would keep freed blocks until the whole GPU was full.
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(settings["gpu_share"] - DRIVER_BYTES / total, device)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        mode = self.compilation_config.cudagraph_mode
        query_lengths = self.vllm_config.get_decode_cudagraph_query_lens(self.decode_query_len)
        self.cudagraph_manager = _NoTargetGraphs(self.vllm_config, self.device, mode, query_lengths)

    def profile_cudagraph_memory(self) -> int:
        """vLLM estimates from the target's graphs, of which there are none."""
        return 0

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: object
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        """Only vLLM's warm-up samples. Each request gets token 0."""
        requests = input_batch.num_reqs
        num_sampled, num_rejected = get_num_sampled_and_rejected(
            torch.ones(requests, dtype=torch.int32, device=self.device),
            input_batch.seq_lens,
            input_batch.cu_num_logits,
            input_batch.idx_mapping,
            self.req_states.prefill_len.gpu,
        )
        tokens = torch.zeros(requests, 1, dtype=torch.int64, device=self.device)
        return SamplerOutput(tokens, None, None, num_sampled, num_rejected), num_sampled, num_rejected

    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        pass


class DrafterExtension:
    """What a Drafter replica adds to vLLM's worker class."""

    def init_worker_extension(self: Any) -> None:
        rebuild_runner(self, DrafterRunner)
