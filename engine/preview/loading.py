"""Load a drafter with vLLM's own model class and loader, into tensors that have shapes and no data.

vLLM does not check a drafter as it checks a target. It skips some tensors that its configuration gives no
place, and leaves parameters that the checkpoint lacks as they happen to be. The drafter then runs, badly.
"""

import re
import tempfile
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from safetensors.torch import _getdtype
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.utils import replace
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.qwen3_dflash import dflash_has_any_non_causal
from vllm.utils.torch_utils import set_default_torch_dtype

from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError
from foredraft.drafters.checkpoints.weights import unpickled
from foredraft.drafters.methods.checks import listed, report_missing

_NOT_WEIGHTS = re.compile(r"(^|\.)t2d$|rotary_emb\.|\.[kv]_scale$")  # for training, or computed at the start
_BORROWED_OR_OPTIONAL = re.compile(r"embed_tokens|lm_head|mask_embedding|draft_id_to_target_id|_scale$")
# A checkpoint may store these though its configuration turns them off.
_SWITCHES = {"input_norm.": "norm_before_fc", "fc.": "use_aux_hidden_state"}
_SWITCHES["confidence_head."] = "enable_confidence_head"


class _Uses(TorchDispatchMode):
    """Notes whose memory each operation reads and writes. A view does neither."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.read: set[torch.UntypedStorage] = set()
        self.written: set[torch.UntypedStorage] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            raise UnreadError("vLLM's loader needs the values of its tensors")
        if not func.is_view:
            memory = [each.untyped_storage() for each in tree_leaves(args) if isinstance(each, Tensor)]
            self.read.update(memory)
            if func._schema.is_mutable:
                self.written.update(memory[:1])
        return func(*args, **kwargs or {})


def dry_load(config: VllmConfig, drafter: Checkpoint) -> Iterator[str]:
    """A sentence for weights that would be dropped, and one for those that would be missing."""
    if drafter.setting("quantization_config") or drafter.file("hf_quant_config.json"):
        raise UnreadError("a quantised drafter is loaded by the GPU's kernels")
    config.speculative_config.draft_model_config.quantization = None  # it would be quantised once loaded
    weights = _empty_weights(drafter)
    _join_a_group_of_one()
    config = _as_the_drafter_sees(config)
    with set_current_vllm_config(config):
        model = _empty_model(config)
        with _Uses() as uses:
            model.load_weights(iter(weights.items()))

    dropped = [
        name
        for name, tensor in weights.items()
        if tensor.untyped_storage() not in uses.read and not _is_unused_on_purpose(name, drafter)
    ]
    if dropped:
        yield (
            f"{drafter.key}: vLLM would load it without {listed(dropped)}, and draft badly; restore the "
            "config.json that it was trained with, or use a drafter of a kind that vLLM has"
        )
    absent = [
        name.removeprefix("model.")
        for name, parameter in model.named_parameters()
        if parameter.untyped_storage() not in uses.written and not _BORROWED_OR_OPTIONAL.search(name)
    ]
    yield from report_missing(drafter, absent)


def _empty_weights(drafter: Checkpoint) -> dict[str, Tensor]:
    try:
        stored = drafter.tensors
    except DeployError:
        raise UnreadError("its weights cannot be read") from None  # which the review of headers reports
    except UnreadError:
        if not drafter.local_pickle():
            raise
        return {name: torch.empty_like(tensor, device="meta") for name, tensor in unpickled(drafter).items()}
    return {
        name: torch.empty(each.shape, dtype=_getdtype(each.dtype), device="meta")
        for name, each in stored.items()
    }


def _as_the_drafter_sees(config: VllmConfig) -> VllmConfig:
    """With the attention backend and the cache type that vLLM's loaders give it."""
    speculation = config.speculative_config
    if speculation.method in ("dflash", "dspark"):  # these do not inherit the target's backend
        non_causal = dflash_has_any_non_causal(speculation.draft_model_config.hf_config)
        attention = replace(config.attention_config, backend=None, use_non_causal=non_causal)
        config = replace(config, attention_config=attention)
    return speculation.apply_draft_overrides(config)


def _empty_model(config: VllmConfig) -> Any:
    """Whole, whatever the tensor parallel size."""
    draft = config.speculative_config.draft_model_config
    if hasattr(draft.hf_text_config, "kv_lora_rank"):
        _pretend_flash_attention()
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        return initialize_model(config, model_config=draft)


def _pretend_flash_attention() -> None:
    """A layer of latent attention cannot be built without a prefill kernel, which the GPU images have."""
    from vllm.v1.attention.backends.mla.prefill import flash_attn

    flash_attn.is_flash_attn_varlen_func_available = lambda: True
    flash_attn.flash_attn_varlen_func = lambda *_, **__: None


def _is_unused_on_purpose(name: str, drafter: Checkpoint) -> bool:
    if _NOT_WEIGHTS.search(name):
        return True
    return any(name.startswith(part) and drafter.setting(key) is False for part, key in _SWITCHES.items())


@cache
def _join_a_group_of_one() -> None:
    """vLLM's layers ask their process group for their share of each weight."""
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/group", 0, backend="gloo")
        ensure_model_parallel_initialized(1, 1)
