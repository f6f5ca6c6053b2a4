"""The product of each row with the matrix of its own LoRA adapter, on the CPU, for float32.

An adapter changes a layer's output by two such products: one shrinks the input to the adapter's rank, and one
expands it again. Each row's adapter is read as the kernel runs, so a recorded launch serves any mix of
adapters. A row's result does not depend on the batch around it.
"""

import numpy as np
import torch
from numba import carray, njit
from numpy.typing import NDArray
from torch import Tensor

from foredraft.kernels.cpu.arithmetic import ceil_div
from foredraft.kernels.cpu.pointers import FLOAT_BYTES, floats, longs
from foredraft.kernels.cpu.threads import Job, claim, launch, worker

_THREADED_MULTIPLICATIONS = 1 << 16  # below this many, waking a thread costs more than it saves
_TASK_MULTIPLICATIONS = 1 << 14  # what a thread claims at a time


def reference(out: Tensor, x: Tensor, matrices: Tensor, slots: Tensor, adds: bool) -> None:
    """`multiply` in PyTorch."""
    for slot, matrix in enumerate(matrices):
        rows = slots[: len(x)] == slot
        product = x[rows] @ matrix.T
        out[rows] = out[rows] + product if adds else product


def multiply(
    out: Tensor,  # [rows, width], which may be some columns of a wider tensor
    x: Tensor,  # [rows, depth]
    matrices: Tensor,  # [adapters, width, depth]
    slots: Tensor,  # [at least rows]: the index of each row's matrix, or -1 if it has no adapter
    adds: bool,
) -> None:
    """Write each row's product to `out`, or add it if `adds`. A row without an adapter is left as it is."""
    x = x.contiguous()
    _check_operands(out, x, matrices, slots)
    adapters, width, depth = matrices.shape
    rows = len(x)
    launch(
        _multiply,
        out.data_ptr(),
        out.stride(0),
        x.data_ptr(),
        matrices.data_ptr(),
        slots.data_ptr(),
        rows,
        adapters,
        width,
        depth,
        adds,
        threaded=rows * width * depth >= _THREADED_MULTIPLICATIONS,
    )


def _check_operands(out: Tensor, x: Tensor, matrices: Tensor, slots: Tensor) -> None:
    """Refuse what would make the worker read or write outside a tensor."""
    _, width, depth = matrices.shape
    rows = len(x)
    has_types = out.dtype == x.dtype == matrices.dtype == torch.float32 and slots.dtype == torch.int64
    has_shapes = out.shape == (rows, width) and x.shape == (rows, depth) and len(slots) >= rows
    has_layouts = out.stride(1) == 1 and matrices.is_contiguous() and slots.is_contiguous()
    if not (has_types and has_shapes and has_layouts):
        given = [f"{tensor.dtype} {list(tensor.shape)}" for tensor in (out, x, matrices, slots)]
        raise ValueError(f"the operands of an adapter's product do not fit each other: {', '.join(given)}")


@njit(fastmath={"reassoc", "contract"})
def _dot(x: NDArray[np.float32], y: NDArray[np.float32]) -> np.float32:
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@worker
def _multiply(job: Job) -> None:
    out_address = job[1]  # [rows, width]
    out_row_stride = job[2]
    x_address = job[3]  # [rows, depth]
    matrices_address = job[4]  # [adapters, width, depth]
    slots = longs(job[5])  # [rows]
    rows = job[6]
    adapters = job[7]
    width = job[8]
    depth = job[9]
    adds = job[10]

    task_columns = ceil_div(_TASK_MULTIPLICATIONS, depth)
    tasks = rows * ceil_div(width, task_columns)
    while True:
        task = claim(job)
        if task >= tasks:
            return
        row = task % rows  # so that neighbouring tasks read the same part of a matrix
        slot = slots[row]
        if not 0 <= slot < adapters:
            continue
        x = carray(floats(x_address + FLOAT_BYTES * row * depth), depth)
        out = floats(out_address + FLOAT_BYTES * row * out_row_stride)
        matrix_address = matrices_address + FLOAT_BYTES * slot * width * depth
        first_column = task // rows * task_columns
        for column in range(first_column, min(first_column + task_columns, width)):
            product = _dot(x, carray(floats(matrix_address + FLOAT_BYTES * column * depth), depth))
            if adds:
                out[column] += product
            else:
                out[column] = product
