"""Load a drafter with vLLM's own model class and loader, into tensors that have shapes and no data.

vLLM does not check a drafter as it checks a target. It skips some tensors that its configuration gives no
place, and leaves parameters that the checkpoint lacks as they happen to be. The drafter then runs, badly.
A load on PyTorch's `meta` device shows both faults, and needs neither the weights nor a GPU.
"""

import re
import tempfile
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig, set_current_vllm_config
from vllm.config.utils import replace
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.qwen3_dflash import dflash_has_any_non_causal
from vllm.utils.torch_utils import set_default_torch_dtype

from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError
from foredraft.drafters.checkpoints.weights import unpickled
from foredraft.drafters.methods.checks import RESTORE_CONFIG
from foredraft.drafters.methods.tensors import report_missing, short_list
from foredraft.engine.preview.tensor_uses import TensorUses

# Stored tensors that vLLM rightly ignores: they are for training, or are computed at the start.
_NOT_WEIGHTS = re.compile(r"(^|\.)t2d$|rotary_emb\.|\.[kv]_scale$")
# Modules that a checkpoint may store though its configuration turns them off, each with the key that does.
_SWITCHED_MODULES = {
    "input_norm.": "norm_before_fc",
    "fc.": "use_aux_hidden_state",
    "confidence_head.": "enable_confidence_head",
}
# Parameters that a checkpoint need not store.
_BORROWED_OR_OPTIONAL = re.compile(r"embed_tokens|lm_head|mask_embedding|draft_id_to_target_id|_scale$")

# By their names in a safetensors header.
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def dry_load(config: VllmConfig, drafter: Checkpoint) -> Iterator[str]:
    """Yield a sentence about the stored tensors that vLLM would drop, and one about those it would miss."""
    if drafter.setting("quantization_config") or drafter.file("hf_quant_config.json"):
        raise UnreadError("a quantised drafter is loaded by the GPU's kernels")
    speculation = config.speculative_config
    assert speculation is not None
    speculation.draft_model_config.quantization = None  # it would be quantised only once it had loaded

    weights = _empty_weights(drafter)
    _join_a_process_group_of_one()
    config = _config_for_the_drafter(config, speculation)
    with set_current_vllm_config(config):
        model = _empty_model(config, speculation.draft_model_config)
        uses = TensorUses()
        with uses:
            model.load_weights(iter(weights.items()))  # type: ignore[operator]  # vLLM's models all have it

    dropped = [
        name
        for name, tensor in weights.items()
        if not uses.has_read(tensor) and not _is_unused_on_purpose(name, drafter)
    ]
    if dropped:
        yield (
            f"{drafter.key}: vLLM would load it without {short_list(dropped)}, and draft badly; "
            f"{RESTORE_CONFIG}, or use a drafter of a kind that vLLM has"
        )

    unset = [
        name.removeprefix("model.")
        for name, parameter in model.named_parameters()
        if not uses.has_written(parameter) and not _BORROWED_OR_OPTIONAL.search(name)
    ]
    yield from report_missing(drafter, unset)


def _empty_weights(drafter: Checkpoint) -> dict[str, Tensor]:
    """Return a tensor without data for each that the checkpoint stores."""
    try:
        stored = drafter.tensors
    except DeployError:
        raise UnreadError("its weights cannot be read") from None  # which the review of headers reports
    except UnreadError:
        if not drafter.local_pickle():
            raise
        return {name: torch.empty_like(tensor, device="meta") for name, tensor in unpickled(drafter).items()}
    return {
        name: torch.empty(tensor.shape, dtype=_DTYPES[tensor.dtype], device="meta")
        for name, tensor in stored.items()
    }


def _config_for_the_drafter(config: VllmConfig, speculation: SpeculativeConfig) -> VllmConfig:
    """Return the configuration with the attention backend and cache type that vLLM gives a drafter."""
    if speculation.method in ("dflash", "dspark"):  # these do not inherit the target's backend
        is_non_causal = dflash_has_any_non_causal(speculation.draft_model_config.hf_config)
        attention = replace(config.attention_config, backend=None, use_non_causal=is_non_causal)
        config = replace(config, attention_config=attention)
    return speculation.apply_draft_overrides(config)


def _empty_model(config: VllmConfig, drafter: ModelConfig) -> nn.Module:
    """Build the drafter's model without data. It is whole, whatever the tensor parallel size."""
    has_latent_attention = hasattr(drafter.hf_text_config, "kv_lora_rank")
    if has_latent_attention:
        _stand_in_for_flash_attention()
    dtype = config.model_config.dtype
    assert not isinstance(dtype, str)  # vLLM has resolved names such as "auto" by now
    with set_default_torch_dtype(dtype), torch.device("meta"):
        model: nn.Module = initialize_model(config, model_config=drafter)
    return model


def _stand_in_for_flash_attention() -> None:
    """Let a layer of latent attention be built. It needs a prefill kernel, which only the GPU images have."""
    from vllm.v1.attention.backends.mla.prefill import flash_attn

    flash_attn.is_flash_attn_varlen_func_available = lambda: True
    flash_attn.flash_attn_varlen_func = lambda *_, **__: None


def _is_unused_on_purpose(name: str, drafter: Checkpoint) -> bool:
    if _NOT_WEIGHTS.search(name):
        return True
    for module, key in _SWITCHED_MODULES.items():
        if name.startswith(module):
            return drafter.setting(key) is False
    return False


@cache
def _join_a_process_group_of_one() -> None:
    """Start the process group that vLLM's layers ask for their share of each weight."""
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(
            world_size=1,
            rank=0,
            distributed_init_method=f"file://{tempfile.mkdtemp()}/group",
            local_rank=0,
            backend="gloo",
        )
        ensure_model_parallel_initialized(tensor_model_parallel_size=1, pipeline_model_parallel_size=1)
