"""Bring a linear layer's weights and inputs into the forms that `simd.multiply_add` reads.

Weights are packed once, as *panels* of PANEL output columns, each a contiguous run of steps. A layer's input
rows are converted before every product, each row on its own, so that no row depends on its batch.
"""

from typing import NamedTuple

import numpy as np
import torch
from numba import carray, njit
from numpy.typing import NDArray
from torch import Tensor

from foredraft.kernels.cpu.arithmetic import ceil_div
from foredraft.kernels.cpu.pointers import FLOAT_BYTES, floats, ints, shorts, signed_shorts
from foredraft.kernels.cpu.simd import BFLOAT16, FLOAT32, INT8, LANES, PANEL, WIDENED
from foredraft.kernels.cpu.threads import Job, claim, launch, worker

_CACHE_LINE_BYTES = 64
_TRANSPOSE_STEPS = 128  # how much of a panel is transposed at a time
_THREADED_VALUES = 1 << 15  # fewer values than this are converted on one thread

_LARGEST_INT8 = 127
_LARGEST_INT16 = 32767
# A row whose magnitudes add up to no more than this cannot overflow an int32, whatever the weights. Half of
# the range is left for what rounding adds.
_LARGEST_ROW_SUM = 2**30 // _LARGEST_INT8
_LEAST_SCALE = 1e-30  # of a row of zeros


def empty_weight(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Uninitialised storage on a cache-line boundary. NumPy asks for huge pages, which PyTorch does not."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE_BYTES
    return torch.from_numpy(raw[start : start + size]).view(dtype).view(shape)


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round [out_features, in_features] to int8. Returns that, and each output's scale as [out_features]."""
    weight = weight.float()
    scales = (weight.abs().amax(dim=1) / _LARGEST_INT8).clamp(min=_LEAST_SCALE)
    return (weight / scales[:, None]).round_().to(torch.int8), scales


def pack_panels(weight: Tensor, form: int) -> Tensor:
    """Rearrange [out_features, in_features] as [panels, steps, PANEL], padded with zeros.

    `weight` has the form's own type. Where a step takes two input features, an element holds both.
    """
    out_features, in_features = weight.shape
    takes_pairs = form in (BFLOAT16, INT8)
    panels = ceil_div(out_features, PANEL)
    extra_inputs = in_features % 2 if takes_pairs else 0
    extra_outputs = panels * PANEL - out_features
    if extra_inputs or extra_outputs:
        weight = torch.nn.functional.pad(weight, (0, extra_inputs, 0, extra_outputs))
    weight = weight.contiguous()
    if takes_pairs:
        weight = weight.view(torch.int32 if form == BFLOAT16 else torch.int16)

    steps = weight.shape[1]
    packed = empty_weight((panels, steps, PANEL), weight.dtype)
    launch(_pack, weight.data_ptr(), packed.data_ptr(), panels, steps, form)
    return packed


@worker
def _pack(job: Job) -> None:
    """Transpose one panel a task."""
    source = job[1]  # [panels, PANEL, steps]
    packed = job[2]  # [panels, steps, PANEL]
    panels = job[3]
    steps = job[4]
    form = job[5]
    while True:
        panel = claim(job)
        if panel >= panels:
            return
        panel_start = panel * PANEL * steps
        for first_step in range(0, steps, _TRANSPOSE_STEPS):
            end_step = min(first_step + _TRANSPOSE_STEPS, steps)
            for column in range(PANEL):
                place = 2 * (column % LANES) + column // LANES if form == WIDENED else column
                source_start = panel_start + column * steps
                if form in (FLOAT32, BFLOAT16):
                    for step in range(first_step, end_step):
                        ints(packed)[panel_start + step * PANEL + place] = ints(source)[source_start + step]
                else:
                    for step in range(first_step, end_step):
                        shorts(packed)[panel_start + step * PANEL + place] = shorts(source)[
                            source_start + step
                        ]


class Rows(NamedTuple):
    """A layer's input rows, converted. The rows of one *slice* of the steps lie together."""

    words: Tensor  # [slices, rows, the steps of a slice]
    scales: Tensor  # [rows]: what one unit of each row stands for; only INT8 fills them


def convert_rows(x: Tensor, form: int, steps: int, slice_steps: int) -> Rows:
    """Convert the contiguous float32 x [rows, in_features] into `steps` words a row."""
    rows, in_features = x.shape
    converted = Rows(x.new_empty(ceil_div(steps, slice_steps), rows, slice_steps), x.new_empty(rows))
    launch(
        _convert_rows,
        x.data_ptr(),
        converted.words.data_ptr(),
        converted.scales.data_ptr(),
        rows,
        in_features,
        slice_steps,
        form,
        threaded=x.numel() >= _THREADED_VALUES,
    )
    return converted


@njit(error_model="numpy")
def _round_to_bfloat16(values: NDArray[np.float32], address: int) -> None:
    """Write the nearest bfloat16 of each value, with ties to even."""
    bits = values.view(np.uint32)
    rounded = carray(shorts(address), len(values))
    for i in range(len(values)):
        nearest = (bits[i] + np.uint32(0x7FFF) + ((bits[i] >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
        rounded[i] = np.uint16(0x7FC0) if np.isnan(values[i]) else np.uint16(nearest)


@njit(error_model="numpy", fastmath={"reassoc"})
def _int16_scale(values: NDArray[np.float32]) -> np.float32:
    """The finest scale at which a row fits int16s, and its products fit an int32."""
    bits = values.view(np.int32)
    largest_bits = np.int32(0)  # magnitudes order as their bits do, and LLVM vectorises this maximum
    total = np.float32(0)
    for i in range(len(values)):
        largest_bits = max(largest_bits, np.int32(bits[i] & 0x7FFFFFFF))
        total += abs(values[i])
    largest = np.int32(largest_bits).view(np.float32)
    return np.float32(max(float(largest / _LARGEST_INT16), float(total / _LARGEST_ROW_SUM), _LEAST_SCALE))


@njit(error_model="numpy")
def _round_to_int16(values: NDArray[np.float32], scale: np.float32, address: int) -> None:
    rounded = carray(signed_shorts(address), len(values))
    factor = np.float32(1) / scale
    for i in range(len(values)):
        rounded[i] = np.int32(np.rint(values[i] * factor))


@worker
def _convert_rows(job: Job) -> None:
    """Convert one row a task."""
    x = job[1]  # [rows, in_features]
    words = job[2]  # [slices, rows, slice_steps]
    scales = floats(job[3])  # [rows]
    rows = job[4]
    in_features = job[5]
    slice_steps = job[6]
    form = job[7]

    takes_pairs = form in (BFLOAT16, INT8)
    slice_features = 2 * slice_steps if takes_pairs else slice_steps
    while True:
        row = claim(job)
        if row >= rows:
            return
        values = carray(floats(x + FLOAT_BYTES * row * in_features), in_features)
        if form == INT8:
            scales[row] = _int16_scale(values)
        for index in range(ceil_div(in_features, slice_features)):
            part = values[index * slice_features : (index + 1) * slice_features]
            address = words + FLOAT_BYTES * (index * rows + row) * slice_steps
            if form == BFLOAT16:
                _round_to_bfloat16(part, address)
            elif form == INT8:
                _round_to_int16(part, np.float32(scales[row]), address)
            else:
                copy = floats(address)
                for i in range(len(part)):
                    copy[i] = part[i]
            if takes_pairs and len(part) % 2:
                shorts(address)[len(part)] = 0


class Scales(NamedTuple):
    """The addresses of the float32 scales of an INT8 product."""

    rows: int
    columns: int


@njit(error_model="numpy")
def rescale(
    out: int, row_bytes: int, rows: tuple[int, int], columns: tuple[int, int], scales: Scales
) -> None:
    """Turn the int32 sums that an INT8 product has left at `out` into float32, in place. For use in a worker.

    `rows` and `columns` are the start and the end of a block that the worker has just finished.
    """
    first_column, end_column = columns
    width = end_column - first_column
    column_scales = carray(floats(scales.columns + FLOAT_BYTES * first_column), width)
    for row in range(*rows):
        sums = carray(ints(out + row * row_bytes + FLOAT_BYTES * first_column), width)
        row_scale = floats(scales.rows)[row]
        for column in range(width):
            result = np.float32(sums[column]) * row_scale * column_scales[column]
            sums[column] = np.float32(result).view(np.int32)
