"""Point a loaded vLLM model's layers at Foredraft's CPU kernels.

Relies on unquantised layers calling `layer.cpu_linear(x, weight, bias)`, and on `forward` being looked up
on the instance. Subclasses of the pointwise layers compute other things, so only exact types are changed.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from foredraft.kernels.cpu import pointwise
from foredraft.kernels.cpu.linear import PackedLinear


class NarrowLinearMethod(UnquantizedLinearMethod):
    """Keeps a bfloat16 weight as it was loaded, for `accelerate` to pack.

    On a CPU with AMX, vLLM would pack a small one itself, with a native operator that its wheel lacks.
    """

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        pass


def is_plain_linear(layer: Any) -> bool:
    """Whether the layer is unquantised and nothing but its own forward pass reads its weight."""
    return (
        type(getattr(layer, "quant_method", None)) in (UnquantizedLinearMethod, NarrowLinearMethod)
        and layer.weight.dim() == 2
        and not getattr(layer, "_cpu_skip_gemm_dispatch", False)
    )


def _is_plain_rotary(layer: Any) -> bool:
    """Scaled variants count too, as long as they differ only in their table."""
    return (
        isinstance(layer, RotaryEmbedding)
        and layer.is_neox_style
        and all(
            getattr(type(layer), name) is getattr(RotaryEmbedding, name)
            for name in ("forward", "forward_native")
        )
    )


class _Linear(PackedLinear):
    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self(x, bias)


def _project(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """An embedding's first use as an output head. Most embeddings never are one, so they pack late."""
    packed = _Linear(weight.data)
    layer.cpu_linear = packed.apply
    return packed(x, bias)


def _norm(weight: Tensor, epsilon: float, x: Tensor, residual: Tensor | None = None) -> Any:
    if residual is None:
        return pointwise.rms_norm(x, weight, epsilon)
    return pointwise.add_rms_norm(x, residual, weight, epsilon)


def _rotate(
    table: Tensor, head_size: int, positions: Tensor, query: Tensor, key: Tensor | None = None
) -> Any:
    query = pointwise.rotate(query, positions, table, head_size)
    return query, None if key is None else pointwise.rotate(key, positions, table, head_size)


def accelerate(model: nn.Module) -> None:
    layer: Any
    for layer in model.modules():
        kind = type(layer)
        if is_plain_linear(layer) and layer.weight.numel():
            layer.cpu_linear = _Linear(layer.weight.data).apply
            layer.weight = nn.Parameter(torch.empty(0, 0), requires_grad=False)
        elif type(getattr(layer, "quant_method", None)) is UnquantizedEmbeddingMethod:
            layer.cpu_linear = partial(_project, layer)
        elif kind is RMSNorm and layer.variance_size_override is None and layer.weight.dtype == torch.float32:
            layer.forward = partial(_norm, layer.weight.data, layer.variance_epsilon)
        elif kind is SiluAndMul:
            layer.forward = pointwise.swiglu
        elif _is_plain_rotary(layer):
            layer.forward = partial(_rotate, layer.cos_sin_cache.float().contiguous(), layer.head_size)
