"""A CPU linear layer for float32 inputs and outputs, with float32, bfloat16 or int8 weights.

Decoding is bound by reading the weights, so they are stored in the order in which they are read, which
`operands.py` describes. One pass over them serves up to TILE_ROWS rows, which is why verifying a proposal
costs little more than decoding one token.

A few rows stream the weights from memory once. Many rows, as in a prefill, are bound by arithmetic instead,
and are multiplied in blocks that stay in the caches.
"""

from enum import Enum
from typing import NamedTuple

import torch
from numba import njit
from torch import Tensor

from foredraft.kernels.cpu.arithmetic import ceil_div
from foredraft.kernels.cpu.operands import Scales, convert_rows, pack_panels, quantise, rescale
from foredraft.kernels.cpu.pointers import FLOAT_BYTES
from foredraft.kernels.cpu.simd import (
    BFLOAT16,
    FLOAT32,
    HAS_FAST_BFLOAT16,
    INT8,
    PANEL,
    TILE_ROWS,
    WIDENED,
    multiply_add,
    step_bytes,
    widest,
)
from foredraft.kernels.cpu.threads import Job, claim, launch, worker

_THREADED_MULTIPLICATIONS = 1 << 16  # below this many, waking a thread costs more than it saves

_STREAMED_ROWS = 4  # more rows than this are as fast in blocks, or faster
_ROW_PADDING = 16  # words, without which the rows of a streamed tile would share one set of the L1 cache
_PREFETCH_BYTES = 2048  # shared among the panels that are read at once
_TASK_BYTES = 1 << 17  # the most weights that a thread claims at a time when streaming
_FEWEST_TASKS = 8  # a small layer gets smaller tasks, so that the threads have some to share

_SLICE_STEPS = 8192 // PANEL  # keeps a slice of a panel in L1 while the tiles of rows pass over it
_BLOCK_TILES = 16  # keeps a slice of the rows in L2 while the panels pass over it
_BLOCK_PANELS = 8

# Code for an instruction that the processor lacks cannot be compiled, even if it would never run.
_BFLOAT16_IF_FAST = BFLOAT16 if HAS_FAST_BFLOAT16 else WIDENED


class Precision(Enum):
    """What a linear layer may round."""

    FLOAT32 = "float32"  # nothing
    BFLOAT16 = "bfloat16"  # its inputs, as a GPU does, if its weights are bfloat16 and that is faster here
    INT8 = "int8"  # its weights to 8 bits with a scale for each output, and its inputs to 16 bits


def reference(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """What `PackedLinear` computes, in PyTorch, but for what its precision rounds."""
    return torch.nn.functional.linear(x, weight.float(), bias)


class _Weights(NamedTuple):
    """The arguments that describe a layer's packed weights to a worker."""

    address: int
    form: int
    panels: int
    steps: int
    scales: int  # their address, for INT8 alone


class PackedLinear:
    """A layer that computes `x @ weight.T + bias` for float32 `x`.

    Unless its precision is INT8, it holds its weights as bfloat16 whenever that loses nothing, and otherwise
    as float32.
    """

    def __init__(
        self,
        weight: Tensor,  # [out_features, in_features]
        precision: Precision = Precision.FLOAT32,
    ) -> None:
        self.out_features, self.in_features = weight.shape
        self._padded_features = ceil_div(self.out_features, PANEL) * PANEL
        self._scales: Tensor | None = None  # [padded features]
        if precision is Precision.INT8:
            stored, scales = quantise(weight)
            self._scales = torch.nn.functional.pad(scales, (0, self._padded_features - self.out_features))
        else:
            stored = _narrowest(weight)
        self.bfloat16 = stored.dtype is torch.bfloat16
        form = _form_of(stored.dtype, precision)
        self.panels = pack_panels(stored, form)
        panels, steps, _ = self.panels.shape
        scales_address = 0 if self._scales is None else self._scales.data_ptr()
        self._weights = _Weights(self.panels.data_ptr(), form, panels, steps, scales_address)

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:  # x: [..., in_features]
        *batch, in_features = x.shape
        if x.dtype is not torch.float32 or in_features != self.in_features:
            raise ValueError(f"expected float32 [..., {self.in_features}], got {x.dtype} {list(x.shape)}")
        out = self._multiply(x.contiguous().view(-1, in_features)).view(*batch, self._padded_features)
        if self._padded_features != self.out_features:
            out = out[..., : self.out_features].contiguous()
        if bias is not None:
            out.add_(bias)
        return out

    def _multiply(self, x: Tensor) -> Tensor:  # from [rows, in_features] to [rows, padded features]
        weights = self._weights
        rows = len(x)
        is_streamed = rows <= _STREAMED_ROWS
        slice_steps = weights.steps + _ROW_PADDING if is_streamed else _SLICE_STEPS
        converted = convert_rows(x, weights.form, weights.steps, slice_steps)
        out = x.new_empty(rows, self._padded_features)
        launch(
            _stream if is_streamed else _blocked,
            converted.words.data_ptr(),
            out.data_ptr(),
            rows,
            *weights,
            converted.scales.data_ptr(),
            threaded=x.numel() * self._padded_features >= _THREADED_MULTIPLICATIONS,
        )
        return out


def _narrowest(weight: Tensor) -> Tensor:
    """The weight as bfloat16 if that holds it exactly, or else as float32."""
    narrowed = weight.to(torch.bfloat16)
    if narrowed is weight or torch.equal(narrowed.to(weight.dtype), weight):
        return narrowed
    return weight.float()


def _form_of(stored: torch.dtype, precision: Precision) -> int:
    if stored is torch.int8:
        return INT8
    if stored is torch.float32:
        return FLOAT32
    return _BFLOAT16_IF_FAST if precision is Precision.BFLOAT16 else WIDENED


@njit(inline="always")
def _multiply_add(
    form: int,
    shape: tuple[int, int, int],
    c: tuple[int, int],
    a: tuple[int, int],
    b: tuple[int, int, int],
    accumulate: bool,
    ahead: tuple[int, int],
) -> None:
    """`multiply_add` for a `form` that is known only at run time."""
    if form == FLOAT32:
        multiply_add(FLOAT32, shape, c, a, b, accumulate, ahead)
    elif form == WIDENED:
        multiply_add(WIDENED, shape, c, a, b, accumulate, ahead)
    elif form == INT8:
        multiply_add(INT8, shape, c, a, b, accumulate, ahead)
    else:
        multiply_add(_BFLOAT16_IF_FAST, shape, c, a, b, accumulate, ahead)


@worker
def _stream(job: Job) -> None:
    """Multiply a few rows, reading each panel once from front to back. A task is a run of panels."""
    x = job[1]  # [rows, steps + _ROW_PADDING]
    out = job[2]  # [rows, panels * PANEL]
    rows = job[3]
    weights = job[4]  # [panels, steps, PANEL]
    form = job[5]
    panels = job[6]
    steps = job[7]
    scales = Scales(columns=job[8], rows=job[9])

    stride = step_bytes(form)
    panel_bytes = steps * stride
    out_row_bytes = FLOAT_BYTES * PANEL * panels
    full_width = widest(rows)
    if panels < _FEWEST_TASKS * full_width:
        full_width = 1
    task_bytes = min(_TASK_BYTES, panels * panel_bytes // _FEWEST_TASKS)
    task_panels = full_width * max(1, task_bytes // (full_width * panel_bytes))
    prefetch_distance = _PREFETCH_BYTES // min(full_width, 2)
    while True:
        panel = claim(job) * task_panels
        if panel >= panels:
            return
        end_panel = min(panel + task_panels, panels)
        while panel < end_panel:
            width = full_width if panel + full_width <= end_panel else 1
            panel_address = weights + panel * panel_bytes
            c = (out + FLOAT_BYTES * PANEL * panel, out_row_bytes)
            a = (x, FLOAT_BYTES * (steps + _ROW_PADDING))
            b = (panel_address, stride, panel_bytes)
            ahead = (panel_address + prefetch_distance, stride)
            _multiply_add(form, (rows, width, steps), c, a, b, accumulate=False, ahead=ahead)
            if form == INT8:
                rescale(out, out_row_bytes, (0, rows), (PANEL * panel, PANEL * (panel + width)), scales)
            panel += width


@worker
def _blocked(job: Job) -> None:
    """Multiply many rows. A task is one block of the output: some tiles of rows, by some panels."""
    x = job[1]  # [slices, rows, _SLICE_STEPS]
    out = job[2]  # [rows, panels * PANEL]
    rows = job[3]
    weights = job[4]  # [panels, steps, PANEL]
    form = job[5]
    panels = job[6]
    all_steps = job[7]
    scales = Scales(columns=job[8], rows=job[9])

    stride = step_bytes(form)
    out_row_bytes = FLOAT_BYTES * PANEL * panels
    tiles = ceil_div(rows, TILE_ROWS)
    # Heights differ by one row at most, since a low tile waits on its own sums.
    least_height, taller_tiles = divmod(rows, tiles)
    row_blocks = ceil_div(tiles, _BLOCK_TILES)
    block_panels = max(1, min(_BLOCK_PANELS, panels // _FEWEST_TASKS))
    column_blocks = ceil_div(panels, block_panels)
    while True:
        task = claim(job)
        if task >= row_blocks * column_blocks:
            return
        row_block, column_block = divmod(task, column_blocks)
        first_tile = row_block * tiles // row_blocks
        end_tile = (row_block + 1) * tiles // row_blocks
        first_panel = column_block * block_panels
        end_panel = min(first_panel + block_panels, panels)
        # While the tiles pass over one slice of weights, each prefetches its share of the next.
        prefetch_stride = ceil_div(stride, end_tile - first_tile)
        for k in range(0, all_steps, _SLICE_STEPS):
            steps = min(_SLICE_STEPS, all_steps - k)
            for panel in range(first_panel, end_panel):
                this_slice = weights + (panel * all_steps + k) * stride
                if panel + 1 < end_panel:
                    next_slice = this_slice + all_steps * stride
                else:
                    next_slice = weights + (first_panel * all_steps + k + steps) * stride
                for tile in range(first_tile, end_tile):
                    first_row = tile * least_height + min(tile, taller_tiles)
                    height = least_height + 1 if tile < taller_tiles else least_height
                    c = (out + first_row * out_row_bytes + FLOAT_BYTES * PANEL * panel, out_row_bytes)
                    a = (x + FLOAT_BYTES * (k * rows + first_row * _SLICE_STEPS), FLOAT_BYTES * _SLICE_STEPS)
                    b = (this_slice, stride, 0)
                    ahead = (next_slice + (tile - first_tile) * steps * prefetch_stride, prefetch_stride)
                    _multiply_add(form, (height, 1, steps), c, a, b, accumulate=k > 0, ahead=ahead)
                    if form == INT8 and k + steps == all_steps:
                        tile_rows = (first_row, first_row + height)
                        rescale(out, out_row_bytes, tile_rows, (PANEL * panel, PANEL * (panel + 1)), scales)
