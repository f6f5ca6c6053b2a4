"""Point a loaded vLLM model's layers at Foredraft's CPU kernels.

Relies on unquantised layers calling `layer.cpu_linear(x, weight, bias)`, and on `forward` being looked up
on the instance. Subclasses of the pointwise layers compute other things, so only exact types are changed.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from foredraft.kernels.cpu import pointwise
from foredraft.kernels.cpu.linear import PackedLinear, Precision


class NarrowLinearMethod(UnquantizedLinearMethod):
    """vLLM's unquantised linear method, but it leaves a bfloat16 weight as loaded, for `accelerate` to pack.

    On a CPU with AMX, vLLM would pack a small one itself, with a native operator that its wheel lacks.
    """

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        pass


def accelerate(layers: Iterable[nn.Module], precision: Precision, keep_weights: bool = False) -> None:
    """Make each of these layers that we have a kernel for use it.

    Linear layers give up their own weights, unless they must `keep_weights` for others to be loaded over.
    """
    for layer in layers:
        if isinstance(layer, BaseLayerWithLoRA):  # it passes for the layer inside it, which comes next
            continue
        if is_plain_linear(layer) and weight_of(layer).numel() > 0:
            override(layer, "cpu_linear", _Linear(weight_of(layer).data, precision).apply)
            if not keep_weights:
                layer.weight = nn.Parameter(torch.empty(0, 0), requires_grad=False)
        elif _method_type(layer) is UnquantizedEmbeddingMethod:
            override(layer, "cpu_linear", partial(_pack_and_project, layer, precision))
        elif _is_plain_norm(layer):
            override(layer, "forward", partial(_norm, layer.weight.data, layer.variance_epsilon))
        elif type(layer) is SiluAndMul:
            override(layer, "forward", pointwise.swiglu)
        elif _is_plain_rotary(layer):
            cos_sin = layer.cos_sin_cache.float().contiguous()
            override(layer, "forward", partial(_rotate, cos_sin, layer.head_size))


def override(module: nn.Module, method: str, function: Callable[..., object]) -> None:
    """Make one module call `function` for the named method. Others of its class are not affected."""
    setattr(module, method, function)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether the layer is unquantised and nothing but its own forward pass reads its weight."""
    return (
        _method_type(layer) in (UnquantizedLinearMethod, NarrowLinearMethod)
        and weight_of(layer).dim() == 2
        and not getattr(layer, "_cpu_skip_gemm_dispatch", False)
    )


def weight_of(layer: nn.Module) -> Tensor:
    """A linear layer's weight [out_features, in_features], which its method adds after it is made."""
    weight = layer.weight
    assert isinstance(weight, Tensor)
    return weight


def _method_type(layer: nn.Module) -> type:
    """The class that holds and applies a layer's weights in vLLM, or NoneType if the layer has none."""
    return type(getattr(layer, "quant_method", None))


def _is_plain_norm(layer: nn.Module) -> TypeGuard[RMSNorm]:
    if type(layer) is not RMSNorm:
        return False
    return layer.variance_size_override is None and layer.weight.dtype == torch.float32


def _is_plain_rotary(layer: nn.Module) -> TypeGuard[RotaryEmbedding]:
    """Whether the layer is a NeoX-style rotary embedding, or a scaled one that differs only in its table."""
    if not isinstance(layer, RotaryEmbedding) or not layer.is_neox_style:
        return False
    kind = type(layer)
    return kind.forward is RotaryEmbedding.forward and kind.forward_native is RotaryEmbedding.forward_native


class _Linear(PackedLinear):
    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The layer in the form of `cpu_linear`, whose `weight` it has no use for."""
        return self(x, bias)


def _pack_and_project(
    embedding: nn.Module, precision: Precision, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Serve an embedding's first use as an output head. Most embeddings never are one, so they pack late."""
    packed = _Linear(weight.data, precision)
    override(embedding, "cpu_linear", packed.apply)
    return packed(x, bias)


def _norm(
    weight: Tensor, epsilon: float, x: Tensor, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    if residual is None:
        return pointwise.rms_norm(x, weight, epsilon)
    return pointwise.add_rms_norm(x, residual, weight, epsilon)


def _rotate(
    cos_sin: Tensor, head_size: int, positions: Tensor, query: Tensor, key: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    query = pointwise.rotate(query, positions, cos_sin, head_size)
    if key is not None:
        key = pointwise.rotate(key, positions, cos_sin, head_size)
    return query, key
