"""Give a loaded drafter other weights, at the addresses that its graphs already read.

Relies on vLLM's layerwise reload doing to a layer's new weights what it did to its first, such as quantising
or shuffling them, and then copying them over the old. Other parameters are loaded in place.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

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


@torch.inference_mode()
def swap_weights(worker: "Worker", weights: Mapping[str, Tensor]) -> None:
    """Load these weights into the worker's drafter. What that shares with the target is left alone."""
    runner = worker.model_runner
    drafter = runner.get_draft_model()
    speculation = worker.vllm_config.speculative_config
    assert drafter is not None
    assert speculation is not None

    shared = set(runner.get_model().modules())
    has_own_head = drafter.get_submodule("lm_head") not in shared
    own_weights = [item for item in weights.items() if has_own_head or not item[0].startswith("lm_head.")]
    layers = _processed_layers(layer for layer in drafter.modules() if layer not in shared)
    with set_current_vllm_config(worker.vllm_config):
        initialize_layerwise_reload(layers)
        try:
            drafter.load_weights(own_weights)  # type: ignore[operator]
        finally:  # until then the layers have no weights at all
            finalize_layerwise_reload(layers, speculation.draft_model_config)
    if isinstance(worker, RepackingWorker):
        worker.repack_drafter()


def _processed_layers(layers: Iterable[nn.Module]) -> nn.Module:
    """Return those of the layers whose weights vLLM may process, as the one module that its reload takes."""
    return nn.ModuleList(layer for layer in layers if isinstance(layer, LinearBase | ParallelLMHead))
