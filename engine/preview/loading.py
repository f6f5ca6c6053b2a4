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
from vllm.utils.torch_utils import set_default_torch_dtype

from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints import Checkpoint, UnreadError
from foredraft.drafters.methods.checks import listed, report_missing
from foredraft.drafters.weights import unpickled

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
    if config.speculative_config.draft_model_config.quantization:
        raise UnreadError("a quantised drafter is loaded by the GPU's kernels")
    weights = _empty_weights(drafter)
    _join_a_group_of_one()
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


def _empty_model(config: VllmConfig) -> Any:
    """Whole, whatever the tensor parallel size, and with the attention backend left to vLLM."""
    speculation = config.speculative_config
    config = replace(config, attention_config=replace(config.attention_config, backend=None))
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        return initialize_model(config, model_config=speculation.draft_model_config)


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
