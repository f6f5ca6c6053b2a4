"""The native operators that vLLM calls directly, in PyTorch. Its official wheel has them only for GPUs."""

from collections.abc import Callable

import torch
from torch import Tensor

_library = torch.library.Library("_C", "FRAGMENT")


def init_cpu_memory_env(nodes: list[int]) -> None:
    """Do nothing.

    vLLM's operator binds memory to a NUMA node. Linux's default, the node that first touches a page, serves
    as well.
    """


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> None:
    """Write the RMS norm of x [..., width] to `out`.

    `weight` is [width], or has one such row for each index of the first dimension of `x`.
    """
    normed = torch.nn.functional.rms_norm(x, x.shape[-1:], eps=epsilon)
    broadcast_dimensions = [1] * (x.dim() - weight.dim())
    scale = weight.view(*weight.shape[:-1], *broadcast_dimensions, -1)
    torch.mul(normed, scale, out=out)


def rotary_embedding(
    positions: Tensor,  # [tokens]
    query: Tensor,  # [tokens, heads * head_size]
    key: Tensor | None,  # [tokens, kv_heads * head_size]
    head_size: int,
    table: Tensor,  # [positions, rotary_size]: cosines, and then sines
    is_neox: bool,
) -> None:
    """Rotate `query` and `key` in place."""
    cos, sin = table[positions, None].chunk(2, dim=-1)  # each [tokens, 1, rotary_size / 2]
    _rotate_in_place(query.view(len(positions), -1, head_size), cos, sin, is_neox)
    if key is not None:
        _rotate_in_place(key.view(len(positions), -1, head_size), cos, sin, is_neox)


def _rotate_in_place(heads: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> None:
    """NeoX pairs each element of the first half with one of the second. The other style pairs neighbours."""
    rotary_size = 2 * cos.shape[-1]
    rotary_part = heads[..., :rotary_size]
    if is_neox:
        first, second = rotary_part.chunk(2, dim=-1)
    else:
        first = rotary_part[..., ::2]
        second = rotary_part[..., 1::2]
    rotated_first = first * cos - second * sin
    rotated_second = second * cos + first * sin
    first.copy_(rotated_first)
    second.copy_(rotated_second)


# Each operator's parameters in PyTorch's schema language, where `!` marks one that is written to.
_PARAMETERS: dict[Callable[..., None], str] = {
    init_cpu_memory_env: "(int[] nodes)",
    rms_norm: "(Tensor! out, Tensor x, Tensor weight, float epsilon)",
    rotary_embedding: (
        "(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor table, bool is_neox)"
    ),
}


def define_operators() -> None:
    """Make the functions above callable as `torch.ops._C.<name>`."""
    for function, parameters in _PARAMETERS.items():
        name = function.__name__
        if not hasattr(torch.ops._C, name):
            _library.define(f"{name}{parameters} -> ()")
        _library.impl(name, function, "CompositeExplicitAutograd")
