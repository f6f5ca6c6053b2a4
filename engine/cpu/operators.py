"""The native operators that vLLM calls directly, which its official wheel has only for GPUs."""

import torch
from torch import Tensor

_library = torch.library.Library("_C", "FRAGMENT")


def init_cpu_memory_env(nodes: list[int]) -> None:
    """It binds memory to a NUMA node. Linux's default, the node that first touches a page, serves as well."""


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> None:
    """A weight of two dimensions has a row for each index of the first of `x`."""
    scale = weight.view(*weight.shape[:-1], *[1] * (x.dim() - weight.dim()), -1)
    torch.mul(torch.nn.functional.rms_norm(x, x.shape[-1:], eps=epsilon), scale, out=out)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, table: Tensor, is_neox: bool
) -> None:
    cos, sin = table[positions, None].chunk(2, -1)
    for x in (query,) if key is None else (query, key):
        turned = x.view(len(positions), -1, head_size)[..., : table.shape[-1]]
        first, second = turned.chunk(2, -1) if is_neox else (turned[..., ::2], turned[..., 1::2])
        first[...], second[...] = first * cos - second * sin, second * cos + first * sin


_SCHEMAS = {
    init_cpu_memory_env: "(int[] nodes)",
    rms_norm: "(Tensor! out, Tensor x, Tensor weight, float epsilon)",
    rotary_embedding: (
        "(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor table, bool is_neox)"
    ),
}


def define_operators() -> None:
    for function, schema in _SCHEMAS.items():
        if not hasattr(torch.ops._C, function.__name__):
            _library.define(f"{function.__name__}{schema} -> ()")
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")
