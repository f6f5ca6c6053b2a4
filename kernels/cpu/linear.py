"""A CPU linear layer that keeps bfloat16 weights and sums in float32.

Decoding is bound by reading the weights, so they are stored in the order in which they are read: panels
of PANEL output columns, each a contiguous [in_features, PANEL] block. One pass over them serves up to
TILE_ROWS rows, which is why verifying a proposal costs little more than decoding one token.

A few rows stream the weights from memory once. Many rows, as in a prefill, are bound by arithmetic instead,
and are multiplied in blocks that stay in the caches. In the workers, `depth` is `in_features`.
"""

from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from foredraft.kernels.cpu.arithmetic import ceil_div
from foredraft.kernels.cpu.pointers import FLOAT_BYTES, floats, shorts
from foredraft.kernels.cpu.simd import LANES, PANEL, TILE_ROWS, multiply_add, widest
from foredraft.kernels.cpu.threads import Job, claim, launch, worker

_CACHE_LINE_BYTES = 64
_BFLOAT16_BYTES = 2
_THREADED_MULTIPLICATIONS = 1 << 16  # below this many, waking a thread costs more than it saves
_TRANSPOSE_DEPTH = 128  # how much of a panel is transposed at a time

_STREAMED_ROWS = 6  # more rows than this, read in place, would share one set of the L1 cache
_PREFETCH_BYTES = 2048  # shared among the panels that are read at once
_TASK_BYTES = 1 << 17  # the weights that a thread claims at a time when streaming

_SLICE_DEPTH = 8192 // PANEL  # keeps a slice of a panel in L1 while the tiles of rows pass over it
_BLOCK_TILES = 16  # keeps a slice of the rows in L2 while the panels pass over it
_BLOCK_PANELS = 8
_FEWEST_COLUMN_BLOCKS = 8  # a narrow layer gets narrower blocks, so that the threads have tasks to share


def reference(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """What `PackedLinear` computes, in PyTorch."""
    return torch.nn.functional.linear(x, weight.float(), bias)


def empty_weight(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Uninitialised storage on a cache-line boundary. NumPy asks for huge pages, which PyTorch does not."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE_BYTES
    return torch.from_numpy(raw[start : start + size]).view(dtype).view(shape)


class _Weights(NamedTuple):
    """The arguments that describe a layer's packed weights to a worker."""

    address: int
    bfloat16: bool
    panels: int
    depth: int


class PackedLinear:
    """A layer that computes `x @ weight.T + bias` for float32 `x`.

    It holds its weights as bfloat16 whenever that loses nothing, and otherwise as float32.
    """

    def __init__(self, weight: Tensor) -> None:  # weight: [out_features, in_features]
        self.out_features, self.in_features = weight.shape
        narrowed = weight.to(torch.bfloat16)
        self.bfloat16 = narrowed is weight or torch.equal(narrowed.to(weight.dtype), weight)
        self.panels = _pack_panels(narrowed if self.bfloat16 else weight.float())
        self._padded_features = len(self.panels) * PANEL
        self._weights = _Weights(
            address=self.panels.data_ptr(),
            bfloat16=self.bfloat16,
            panels=len(self.panels),
            depth=self.in_features,
        )

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:  # x: [..., in_features]
        *batch, depth = x.shape
        if x.dtype is not torch.float32 or depth != self.in_features:
            raise ValueError(f"expected float32 [..., {self.in_features}], got {x.dtype} {list(x.shape)}")
        x = x.contiguous()
        rows = x.numel() // depth
        out = x.new_empty(*batch, self._padded_features)
        threaded = rows * depth * self._padded_features >= _THREADED_MULTIPLICATIONS
        if rows <= _STREAMED_ROWS:
            launch(_stream, x.data_ptr(), out.data_ptr(), rows, *self._weights, threaded=threaded)
        else:
            sliced = x.new_empty(ceil_div(depth, _SLICE_DEPTH), rows, _SLICE_DEPTH)
            launch(_slice_rows, x.data_ptr(), sliced.data_ptr(), rows, depth, threaded=threaded)
            launch(_blocked, sliced.data_ptr(), out.data_ptr(), rows, *self._weights, threaded=threaded)
        if self._padded_features != self.out_features:
            out = out[..., : self.out_features].contiguous()
        if bias is not None:
            out.add_(bias)
        return out


def _pack_panels(weight: Tensor) -> Tensor:
    """Rearrange [out_features, depth] as [panels, depth, PANEL], filling the last panel with zeros."""
    out_features, depth = weight.shape
    panels = ceil_div(out_features, PANEL)
    padding = panels * PANEL - out_features
    if padding > 0:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, padding))
    weight = weight.contiguous()
    packed = empty_weight((panels, depth, PANEL), weight.dtype)
    if weight.dtype is torch.bfloat16:
        launch(_pack_bfloat16, weight.data_ptr(), packed.data_ptr(), panels, depth)
    else:
        packed.copy_(weight.view(panels, PANEL, depth).transpose(1, 2))
    return packed


@worker
def _pack_bfloat16(job: Job) -> None:
    """Transpose one panel a task, pairing its columns into words as `multiply_add` reads them."""
    source = shorts(job[1])  # [panels, PANEL, depth]
    packed = shorts(job[2])  # [panels, depth, LANES, 2]
    panels = job[3]
    depth = job[4]
    while True:
        panel = claim(job)
        if panel >= panels:
            return
        panel_start = panel * PANEL * depth
        for first_k in range(0, depth, _TRANSPOSE_DEPTH):
            for column in range(PANEL):
                word = column % LANES
                half = column // LANES
                column_start = panel_start + 2 * word + half
                for k in range(first_k, min(first_k + _TRANSPOSE_DEPTH, depth)):
                    packed[column_start + k * PANEL] = source[panel_start + column * depth + k]


@worker
def _slice_rows(job: Job) -> None:
    """Copy one slice of the depth a task, so that the rows of a slice lie together."""
    x = floats(job[1])  # [rows, depth]
    sliced = floats(job[2])  # [slices, rows, _SLICE_DEPTH]
    rows = job[3]
    depth = job[4]
    while True:
        first_k = claim(job) * _SLICE_DEPTH
        if first_k >= depth:
            return
        for row in range(rows):
            for k in range(min(_SLICE_DEPTH, depth - first_k)):
                sliced[first_k * rows + row * _SLICE_DEPTH + k] = x[row * depth + first_k + k]


@njit(inline="always")
def _step_bytes(bfloat16: int) -> int:
    """The size of one step of a panel: its PANEL weights for one input feature."""
    return PANEL * (_BFLOAT16_BYTES if bfloat16 else FLOAT_BYTES)


@njit(inline="always")
def _multiply_add(
    bfloat16: int,
    shape: tuple[int, int, int],
    c: tuple[int, int],
    a: tuple[int, int],
    b: tuple[int, int, int],
    accumulate: bool,
    ahead: tuple[int, int],
) -> None:
    """`multiply_add` for a `bfloat16` that is known only at run time."""
    if bfloat16:
        multiply_add(True, shape, c, a, b, accumulate, ahead)
    else:
        multiply_add(False, shape, c, a, b, accumulate, ahead)


@worker
def _stream(job: Job) -> None:
    """Multiply a few rows, reading each panel once from front to back. A task is a run of panels."""
    x = job[1]  # [rows, depth]
    out = job[2]  # [rows, panels * PANEL]
    rows = job[3]
    weights = job[4]  # [panels, depth, PANEL]
    bfloat16 = job[5]
    panels = job[6]
    depth = job[7]

    step_bytes = _step_bytes(bfloat16)
    panel_bytes = depth * step_bytes
    out_row_bytes = FLOAT_BYTES * PANEL * panels
    full_width = widest(rows)
    task_panels = full_width * max(1, _TASK_BYTES // (full_width * panel_bytes))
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
            a = (x, FLOAT_BYTES * depth)
            b = (panel_address, step_bytes, panel_bytes)
            ahead = (panel_address + prefetch_distance, step_bytes)
            _multiply_add(bfloat16, (rows, width, depth), c, a, b, accumulate=False, ahead=ahead)
            panel += width


@worker
def _blocked(job: Job) -> None:
    """Multiply many rows. A task is one block of the output: some tiles of rows, by some panels."""
    x = job[1]  # [slices, rows, _SLICE_DEPTH]
    out = job[2]  # [rows, panels * PANEL]
    rows = job[3]
    weights = job[4]  # [panels, depth, PANEL]
    bfloat16 = job[5]
    panels = job[6]
    depth = job[7]

    step_bytes = _step_bytes(bfloat16)
    out_row_bytes = FLOAT_BYTES * PANEL * panels
    tiles = ceil_div(rows, TILE_ROWS)
    # Heights differ by one row at most, since a low tile waits on its own sums.
    least_height, taller_tiles = divmod(rows, tiles)
    row_blocks = ceil_div(tiles, _BLOCK_TILES)
    block_panels = max(1, min(_BLOCK_PANELS, panels // _FEWEST_COLUMN_BLOCKS))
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
        prefetch_stride = ceil_div(step_bytes, end_tile - first_tile)
        for k in range(0, depth, _SLICE_DEPTH):
            steps = min(_SLICE_DEPTH, depth - k)
            for panel in range(first_panel, end_panel):
                this_slice = weights + (panel * depth + k) * step_bytes
                if panel + 1 < end_panel:
                    next_slice = this_slice + depth * step_bytes
                else:
                    next_slice = weights + (first_panel * depth + k + steps) * step_bytes
                for tile in range(first_tile, end_tile):
                    first_row = tile * least_height + min(tile, taller_tiles)
                    height = least_height + 1 if tile < taller_tiles else least_height
                    c = (out + first_row * out_row_bytes + FLOAT_BYTES * PANEL * panel, out_row_bytes)
                    a = (x + FLOAT_BYTES * (k * rows + first_row * _SLICE_DEPTH), FLOAT_BYTES * _SLICE_DEPTH)
                    b = (this_slice, step_bytes, 0)
                    ahead = (next_slice + (tile - first_tile) * steps * prefetch_stride, prefetch_stride)
                    _multiply_add(bfloat16, (height, 1, steps), c, a, b, accumulate=k > 0, ahead=ahead)
