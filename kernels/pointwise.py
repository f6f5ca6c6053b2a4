"""RMS norm, rotary embedding and SwiGLU on the CPU, for float32.

In PyTorch each is five to twenty small operations, whose dispatch costs a small drafter more than its
weights do. Here each is one call, and a row's result does not depend on the batch around it.
"""

from typing import Any

import numpy as np
import torch
from numba import carray, njit

from foredraft.kernels.simd import exp, floats, longs


def rms_norm_reference(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, epsilon)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    x = x.contiguous()  # [..., width]
    out = torch.empty_like(x)
    _rms_norm(x.data_ptr(), weight.data_ptr(), out.data_ptr(), x.numel(), weight.numel(), epsilon)
    return out


def swiglu_reference(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def swiglu(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    *batch, both = x.shape  # [..., gate and up side by side]
    out = x.new_empty(*batch, both // 2)
    _swiglu(x.data_ptr(), out.data_ptr(), x.numel() // both, both // 2)
    return out


def rotate_reference(x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, head_size: int) -> torch.Tensor:
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = x.reshape(len(x), -1, head_size).split([half, half, head_size - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).view(x.shape)


def rotate(x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, head_size: int) -> torch.Tensor:
    """NeoX-style rotary embedding of x [tokens, heads * head_size], with cos_sin [positions, rotary_size]."""
    if x.dim() != 2 or x.stride(1) != 1:
        return rotate(x.reshape(len(x), -1).contiguous(), positions, cos_sin, head_size).view(x.shape)
    tokens, width = x.shape
    positions = positions.long().contiguous()
    out = x.new_empty(tokens, width)
    table = (cos_sin.data_ptr(), *cos_sin.shape)
    _rotate(x.data_ptr(), x.stride(0), out.data_ptr(), tokens, width, head_size, positions.data_ptr(), *table)
    return out


@njit("void(i8, i8, i8, i8, i8, f4)", cache=True, error_model="numpy", fastmath={"reassoc"})
def _rms_norm(x_at: int, weight_at: int, out_at: int, size: int, width: int, epsilon: Any) -> None:
    shape = (size // width, width)
    x, weight, out = carray(floats(x_at), shape), carray(floats(weight_at), width), carray(floats(out_at), shape)
    for row in range(len(x)):
        squares = np.float32(0)
        for i in range(width):
            squares += x[row, i] * x[row, i]
        scale = np.float32(1) / np.sqrt(squares / np.float32(width) + epsilon)
        for i in range(width):
            out[row, i] = x[row, i] * scale
        for i in range(width):  # a loop of its own, so that the two products are never reordered
            out[row, i] *= weight[i]


@njit("void(i8, i8, i8, i8)", cache=True, error_model="numpy")
def _swiglu(x_at: int, out_at: int, rows: int, width: int) -> None:
    x, out = carray(floats(x_at), (rows, 2, width)), carray(floats(out_at), (rows, width))
    for row in range(rows):
        gate, up, result = x[row, 0], x[row, 1], out[row]
        for i in range(width):
            result[i] = gate[i] / (np.float32(1) + exp(-gate[i])) * up[i]


@njit("void(i8, i8, i8, i8, i8, i8, i8, i8, i8, i8)", cache=True, error_model="numpy")
def _rotate(
    x_at: int, x_row: int, out_at: int, tokens: int, width: int, head_size: int,
    positions_at: int, table_at: int, table_rows: int, rotary_size: int,
) -> None:  # fmt: skip
    x, out, positions, table = floats(x_at), floats(out_at), longs(positions_at), floats(table_at)
    half = rotary_size // 2
    for token in range(tokens):
        if not 0 <= positions[token] < table_rows:
            raise IndexError("a position lies outside the rotary table")
        cos = positions[token] * rotary_size
        for head in range(0, width, head_size):
            source, into = token * x_row + head, token * width + head
            for i in range(half):
                first, second = x[source + i], x[source + half + i]
                out[into + i] = first * table[cos + i] - second * table[cos + half + i]
                out[into + half + i] = second * table[cos + i] + first * table[cos + half + i]
            for i in range(rotary_size, head_size):
                out[into + i] = x[source + i]
