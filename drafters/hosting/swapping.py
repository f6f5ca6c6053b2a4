"""Give a loaded drafter other weights, at the addresses that its graphs already read.

Relies on vLLM's loaders copying into an unquantised parameter in place, which takes no memory on the device,
and on its layerwise reload quantising the others' new weights and then copying them over the old.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.v1.worker.extensible_kv_cache import kv_cache_lent_for_weight_update

from foredraft.drafters.checkpoints.in_vllm import checkpoint_of
from foredraft.drafters.checkpoints.weights import read_tensors, tensor_names
from foredraft.drafters.learning.weights import NEVER_CHANGED, check_weights, plain_name

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


@runtime_checkable
class RepackingWorker(Protocol):
    """A worker that computes with copies of the weights, as the CPU platform's does."""

    def repack_drafter(self) -> None: ...


def read_version(vllm_config: VllmConfig, file: str | None) -> dict[str, Tensor]:
    """Return the weights in a version's `file`, or without one those that the engine started with.

    Raises `ValueError` for weights that this engine's drafter cannot take.
    """
    assert vllm_config.speculative_config is not None
    checkpoint = checkpoint_of(vllm_config, vllm_config.speculative_config.draft_model_config)
    names = [name for name in tensor_names(checkpoint) if plain_name(name) != NEVER_CHANGED]
    first = {plain_name(name): tensor for name, tensor in read_tensors(checkpoint, names)}
    if file is None:
        return first
    weights = load_file(file)
    weights.pop(NEVER_CHANGED, None)
    check_weights(weights, like=first, vocab=vllm_config.model_config.get_vocab_size())
    return weights


@contextmanager
def room_to_swap(worker: "Worker") -> Iterator[None]:
    """Lift vLLM's cap on PyTorch's memory for a swap. Raises at once if too little is free."""
    cache = worker.model_runner.extensible_kv_cache
    layers = _quantised_layers(worker)
    with kv_cache_lent_for_weight_update(cache, layers, reclaimable=False, fail_if_short=True):
        yield


@torch.inference_mode()
def swap_weights(worker: "Worker", weights: Mapping[str, Tensor]) -> None:
    """Load these weights into the worker's drafter. What that shares with the target is left alone.

    If it raises, the drafter has a mixture of old and new weights, all of them still at their addresses.
    """
    drafter = worker.model_runner.get_draft_model()
    speculation = worker.vllm_config.speculative_config
    assert drafter is not None
    assert speculation is not None

    has_own_head = drafter.get_submodule("lm_head") in _own_layers(worker)
    own_weights = [item for item in weights.items() if has_own_head or not item[0].startswith("lm_head.")]
    quantised = _quantised_layers(worker)
    with set_current_vllm_config(worker.vllm_config), _keeping_tensors(quantised):
        initialize_layerwise_reload(quantised)
        drafter.load_weights(own_weights)  # type: ignore[operator]
        finalize_layerwise_reload(quantised, speculation.draft_model_config)
    if isinstance(worker, RepackingWorker):
        worker.repack_drafter()


def is_quantised(layer: nn.Module) -> bool:
    """Return whether a layer holds its weights in another form than a checkpoint does."""
    if not isinstance(layer, LinearBase | ParallelLMHead):
        return False
    return not isinstance(layer.quant_method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod)


def _own_layers(worker: "Worker") -> list[nn.Module]:
    drafter = worker.model_runner.get_draft_model()
    assert drafter is not None
    shared = set(worker.model_runner.get_model().modules())
    return [layer for layer in drafter.modules() if layer not in shared]


def _quantised_layers(worker: "Worker") -> nn.ModuleList:
    """Return the drafter's own, as the one module that vLLM's reload takes."""
    return nn.ModuleList(filter(is_quantised, _own_layers(worker)))


@contextmanager
def _keeping_tensors(layers: nn.ModuleList) -> Iterator[None]:
    """Give the layers their tensors back if a reload fails. vLLM would free them under the graphs."""
    tensors = [(layer, dict(layer._parameters), dict(layer._buffers)) for layer in layers]
    try:
        yield
    except BaseException:
        for layer, parameters, buffers in tensors:
            get_layerwise_info(layer).reset()
            layer._parameters = parameters
            layer._buffers = buffers
        raise
