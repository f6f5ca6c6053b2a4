"""RMS norm, rotary embedding and SwiGLU on the CPU, for float32.

In PyTorch each is five to twenty small operations, whose dispatch costs a small drafter more than its
weights do. Here each is one launch, and a row's result does not depend on the batch around it.
"""

from typing import Any

import numpy as np
import torch
from numba import carray, njit
from torch import Tensor

from foredraft.kernels.cpu.simd import exp, float_from_bits, floats, longs
from foredraft.kernels.cpu.threads import claim, float_bits, launch, worker

_THREADED_SIZE = 1 << 16


def rms_norm_reference(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, epsilon)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _normalise(x.contiguous(), weight, epsilon, 0, 0)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    x, residual, total = x.contiguous(), residual.contiguous(), x.new_empty(x.shape)
    return _normalise(x, weight, epsilon, residual.data_ptr(), total.data_ptr()), total


def _normalise(x: Tensor, weight: Tensor, epsilon: float, residual: int, total: int) -> Tensor:
    out, size, width = x.new_empty(x.shape), x.numel(), weight.numel()  # x: [..., width]
    addresses = (x.data_ptr(), residual, total, weight.data_ptr(), out.data_ptr())
    launch(_rms_norm, *addresses, size // width, width, float_bits(epsilon), threaded=size > _THREADED_SIZE)
    return out


def swiglu_reference(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def swiglu(x: Tensor) -> Tensor:
    x, size = x.contiguous(), x.numel()
    *batch, both = x.shape  # [..., gate and up side by side]
    out = x.new_empty(*batch, both // 2)
    launch(
        _swiglu, x.data_ptr(), out.data_ptr(), size // both, both // 2, threaded=size > _THREADED_SIZE // 4
    )
    return out


def rotate_reference(x: Tensor, positions: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = x.reshape(len(x), -1, head_size).split([half, half, head_size - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).view(x.shape)


def rotate(x: Tensor, positions: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
    """NeoX-style rotary embedding of x [tokens, heads * head_size], with cos_sin [positions, rotary_size].

    A position outside the table gives NaN.
    """
    if x.dim() != 2 or x.stride(1) != 1:
        return rotate(x.reshape(len(x), -1).contiguous(), positions, cos_sin, head_size).view(x.shape)
    positions, out = positions.long().contiguous(), x.new_empty(x.shape)
    launch(
        _rotate,
        *(x.data_ptr(), x.stride(0), out.data_ptr(), *x.shape, head_size),
        *(positions.data_ptr(), cos_sin.data_ptr(), *cos_sin.shape),
        threaded=x.numel() > _THREADED_SIZE,
    )
    return out


@njit(fastmath={"reassoc"})
def _sum_of_squares(x: Any) -> Any:
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * x[i]
    return total


@worker
def _rms_norm(job: Any) -> None:
    rows, width, epsilon = job[6], job[7], float_from_bits(job[8])
    weight = floats(job[4])
    while True:
        row = claim(job)
        if row >= rows:
            return
        offset = 4 * row * width
        x, out = carray(floats(job[1] + offset), width), floats(job[5] + offset)
        if job[2]:
            residual, total = floats(job[2] + offset), carray(floats(job[3] + offset), width)
            for i in range(width):
                total[i] = x[i] + residual[i]
            x = total
        scale = np.float32(1) / np.sqrt(_sum_of_squares(x) / np.float32(width) + epsilon)
        for i in range(width):
            out[i] = x[i] * scale * weight[i]


@worker
def _swiglu(job: Any) -> None:
    rows, width = job[3], job[4]
    while True:
        row = claim(job)
        if row >= rows:
            return
        x, out = floats(job[1] + 8 * row * width), floats(job[2] + 4 * row * width)
        for i in range(width):
            out[i] = x[i] / (np.float32(1) + exp(-x[i])) * x[width + i]


@worker
def _rotate(job: Any) -> None:
    x_row, tokens, width, head_size = job[2], job[4], job[5], job[6]
    positions, table_rows, rotary_size = longs(job[7]), job[9], job[10]
    half = rotary_size // 2
    while True:
        token = claim(job)
        if token >= tokens:
            return
        if not 0 <= positions[token] < table_rows:
            carray(floats(job[3] + 4 * token * width), width)[:] = np.nan
            continue
        table = floats(job[8] + 4 * positions[token] * rotary_size)
        for head in range(0, width, head_size):
            x, out = floats(job[1] + 4 * (token * x_row + head)), floats(job[3] + 4 * (token * width + head))
            for i in range(half):
                out[i] = x[i] * table[i] - x[half + i] * table[half + i]
            for i in range(half):
                out[half + i] = x[half + i] * table[i] + x[i] * table[half + i]
            for i in range(rotary_size, head_size):
                out[i] = x[i]
