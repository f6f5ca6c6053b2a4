"""RMS norm, SwiGLU and rotary embedding on the CPU, for float32.

In PyTorch each is five to twenty small operations, whose dispatch costs a small drafter more than its
weights do. Here each is one launch with one row a task, and a row's result does not depend on the batch
around it.
"""

import numpy as np
import torch
from numba import carray, njit
from numpy.typing import NDArray
from torch import Tensor

from foredraft.kernels.cpu.arithmetic import exp
from foredraft.kernels.cpu.pointers import FLOAT_BYTES, float_from_bits, floats, longs
from foredraft.kernels.cpu.threads import Job, claim, float_bits, launch, worker

# An input of no more elements than this stays on one thread.
_THREADED_SIZE = 1 << 16
_THREADED_SWIGLU_SIZE = _THREADED_SIZE // 4

_NULL = 0


def rms_norm_reference(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """`rms_norm` in PyTorch."""
    return torch.nn.functional.rms_norm(x, weight.shape, weight, epsilon)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Divide each row of x [..., width] by its root mean square, and multiply it by weight [width]."""
    return _launch_rms_norm(x.contiguous(), weight, epsilon, residual_address=_NULL, total_address=_NULL)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    x = x.contiguous()
    residual = residual.contiguous()
    total = x.new_empty(x.shape)
    normed = _launch_rms_norm(
        x, weight, epsilon, residual_address=residual.data_ptr(), total_address=total.data_ptr()
    )
    return normed, total


def _launch_rms_norm(
    x: Tensor, weight: Tensor, epsilon: float, residual_address: int, total_address: int
) -> Tensor:
    out = x.new_empty(x.shape)
    size = x.numel()
    width = weight.numel()
    rows = size // width
    launch(
        _rms_norm,
        x.data_ptr(),
        residual_address,
        total_address,
        weight.data_ptr(),
        out.data_ptr(),
        rows,
        width,
        float_bits(epsilon),
        threaded=size > _THREADED_SIZE,
    )
    return out


@njit(fastmath={"reassoc"})
def _sum_of_squares(x: NDArray[np.float32]) -> np.float32:
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * x[i]
    return total


@worker
def _rms_norm(job: Job) -> None:
    x_address = job[1]  # [rows, width], like the residual, the total and the output
    residual_address = job[2]
    total_address = job[3]
    weight = floats(job[4])  # [width]
    out_address = job[5]
    rows = job[6]
    width = job[7]
    epsilon = float_from_bits(job[8])
    while True:
        row = claim(job)
        if row >= rows:
            return
        offset = FLOAT_BYTES * row * width
        x = carray(floats(x_address + offset), width)
        out = floats(out_address + offset)
        if residual_address != _NULL:
            residual = floats(residual_address + offset)
            total = carray(floats(total_address + offset), width)
            for i in range(width):
                total[i] = x[i] + residual[i]
            x = total
        mean_square = _sum_of_squares(x) / np.float32(width)
        scale = np.float32(1) / np.sqrt(mean_square + epsilon)
        for i in range(width):
            out[i] = x[i] * scale * weight[i]


def swiglu_reference(x: Tensor) -> Tensor:
    """`swiglu` in PyTorch."""
    gate, up = x.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def swiglu(x: Tensor) -> Tensor:
    """`silu(gate) * up` [..., width], for x [..., 2 * width] that has `gate` and `up` side by side."""
    x = x.contiguous()
    *batch, in_width = x.shape
    size = x.numel()
    rows = size // in_width
    width = in_width // 2
    out = x.new_empty(*batch, width)
    launch(_swiglu, x.data_ptr(), out.data_ptr(), rows, width, threaded=size > _THREADED_SWIGLU_SIZE)
    return out


@worker
def _swiglu(job: Job) -> None:
    x_address = job[1]  # [rows, 2 * width]
    out_address = job[2]  # [rows, width]
    rows = job[3]
    width = job[4]
    while True:
        row = claim(job)
        if row >= rows:
            return
        x = floats(x_address + FLOAT_BYTES * row * 2 * width)
        out = floats(out_address + FLOAT_BYTES * row * width)
        for i in range(width):
            gate = x[i]
            up = x[width + i]
            out[i] = gate / (np.float32(1) + exp(-gate)) * up


def rotate_reference(x: Tensor, positions: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
    """`rotate` in PyTorch."""
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)  # each [tokens, 1, rotary_size / 2]
    half = cos.shape[-1]
    heads = x.reshape(len(x), -1, head_size)
    first, second, unrotated = heads.split([half, half, head_size - 2 * half], dim=-1)
    parts = [first * cos - second * sin, second * cos + first * sin, unrotated]
    return torch.cat(parts, dim=-1).view(x.shape)


def rotate(x: Tensor, positions: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
    """The NeoX-style rotary embedding of x [tokens, heads * head_size].

    A row of `cos_sin` [positions, rotary_size] has one position's cosines and then its sines. A position
    outside that table gives NaN.
    """
    if x.dim() != 2 or x.stride(1) != 1:
        flattened = x.reshape(len(x), -1).contiguous()
        return rotate(flattened, positions, cos_sin, head_size).view(x.shape)
    positions = positions.long().contiguous()
    tokens, width = x.shape
    table_rows, rotary_size = cos_sin.shape
    out = x.new_empty(x.shape)
    launch(
        _rotate,
        x.data_ptr(),
        x.stride(0),
        out.data_ptr(),
        tokens,
        width,
        head_size,
        positions.data_ptr(),
        cos_sin.data_ptr(),
        table_rows,
        rotary_size,
        threaded=tokens * width > _THREADED_SIZE,
    )
    return out


@worker
def _rotate(job: Job) -> None:
    x_address = job[1]  # [tokens, width]
    x_token_stride = job[2]
    out_address = job[3]  # [tokens, width]
    tokens = job[4]
    width = job[5]
    head_size = job[6]
    positions = longs(job[7])  # [tokens]
    table_address = job[8]  # [table_rows, rotary_size]
    table_rows = job[9]
    rotary_size = job[10]

    half = rotary_size // 2
    while True:
        token = claim(job)
        if token >= tokens:
            return
        position = positions[token]
        x_row = x_address + FLOAT_BYTES * token * x_token_stride
        out_row = out_address + FLOAT_BYTES * token * width
        if not 0 <= position < table_rows:
            carray(floats(out_row), width)[:] = np.nan
            continue
        cos_sin = floats(table_address + FLOAT_BYTES * position * rotary_size)
        for head_start in range(0, width, head_size):
            x = floats(x_row + FLOAT_BYTES * head_start)
            out = floats(out_row + FLOAT_BYTES * head_start)
            for i in range(half):
                out[i] = x[i] * cos_sin[i] - x[half + i] * cos_sin[half + i]
            for i in range(half):
                out[half + i] = x[half + i] * cos_sin[i] + x[i] * cos_sin[half + i]
            for i in range(rotary_size, head_size):
                out[i] = x[i]
