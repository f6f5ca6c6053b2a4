"""The platform class, through which vLLM finds everything else in this package."""

import warnings
from typing import TYPE_CHECKING

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.cpu_resource_utils import get_memory_affinity

from foredraft.engine.startup import EXPECTED_ON_CPU, hide_warnings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

_DEFAULT_BLOCK_SIZE = 32  # the smallest that the attention kernel takes

hide_warnings(EXPECTED_ON_CPU)


class ForedraftCpuPlatform(CpuPlatform):
    """vLLM's CPU platform without its native extension, which the official wheel lacks."""

    simple_compile_backend = "eager"  # Inductor would need a C++ compiler

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """The type of activations and the KV cache. Weights keep their checkpoint's precision."""
        return [torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        """The NUMA node of a data-parallel rank. vLLM would want one for each, but nothing is bound here."""
        node: int = get_memory_affinity()[0]
        return node

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False  # nothing is traced, so skip PyTorch's dispatcher

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        if attn_selector_config.use_mla or attn_selector_config.use_sparse or attn_selector_config.has_sink:
            raise ValueError(
                "hardware: cpu cannot run latent, sparse or sink attention; serve this model on a GPU"
            )
        return "foredraft.engine.cpu.attention.PagedBackend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "foredraft.engine.cpu.lora.AdapterKernels"

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        import vllm.v1.worker.cpu.shm  # noqa: F401  # swaps CUDA streams for no-ops, before the runner loads

        from foredraft.engine.cpu import step

        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # it inspects every module
            step.install()

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Refuse what the kernels cannot compute, choose our worker, and turn compilation off."""
        from vllm.config import CompilationMode

        _require_float32(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "foredraft.engine.cpu.worker.CpuWorker"
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False

        # The parent forces a worker process of its own and the synchronous scheduler. Neither is needed.
        executor = parallel.distributed_executor_backend
        async_scheduling = vllm_config.scheduler_config.async_scheduling
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor
        vllm_config.scheduler_config.async_scheduling = async_scheduling

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = _DEFAULT_BLOCK_SIZE


def _require_float32(vllm_config: "VllmConfig") -> None:
    model = vllm_config.model_config
    if model is not None and model.dtype != torch.float32:
        raise ValueError(
            f"dtype: hardware cpu computes in float32, not {model.dtype}; leave dtype out, and "
            "bfloat16 weights still stay bfloat16 in memory"
        )
    if vllm_config.cache_config.cache_dtype != "auto":
        raise ValueError("kv_cache_dtype: hardware cpu keeps a float32 cache; leave kv_cache_dtype out")
    lora = vllm_config.lora_config
    if lora is not None and lora.lora_dtype != torch.float32:
        raise ValueError("lora_dtype: hardware cpu keeps adapters in float32; leave lora_dtype out")
