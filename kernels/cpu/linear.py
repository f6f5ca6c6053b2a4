"""A CPU linear layer that keeps bfloat16 weights and sums in float32.

Decoding is bound by reading the weights, so they are stored in the order in which they are read: panels
of PANEL output columns, each a contiguous [in_features, PANEL] block. One pass over them serves up to
TILE_ROWS rows, which is why verifying a proposal costs little more than decoding one token.
"""

from typing import Any

import numpy as np
import torch
from numba import njit

from foredraft.kernels.cpu.simd import LANES, PANEL, TILE_ROWS, floats, multiply_add, shorts, widest
from foredraft.kernels.cpu.threads import claim, launch, worker

_DIRECT_ROWS = 6  # more rows than this, read in place, would share one set of the L1 cache
_PREFETCH_BYTES = 2048  # shared among the panels that are read at once
_TASK_BYTES = 1 << 17  # weights that a thread claims at a time when streaming
_BLOCK_DEPTH = 8192 // PANEL  # keeps a slice of a panel in L1 while the row tiles pass over it
_BLOCK_TILES = 16  # keeps a slice of the rows in L2 while the panels pass over it
_BLOCK_PANELS = 8
_THREADED_WEIGHTS = 1 << 16  # below this many multiplications, waking a thread costs more than it saves


def reference(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.nn.functional.linear(x, weight.float(), bias)


def empty_weight(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Uninitialised storage on a cache-line boundary. NumPy asks for huge pages, which PyTorch does not."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return torch.from_numpy(raw[start : start + size]).view(dtype).view(shape)


class PackedLinear:
    """`x @ weight.T + bias` for float32 `x`. Weights are held as bfloat16 whenever that loses nothing."""

    def __init__(self, weight: torch.Tensor) -> None:  # weight: [out_features, in_features]
        self.out_features, self.in_features = weight.shape
        narrow = weight.to(torch.bfloat16)
        self.bfloat16 = narrow is weight or torch.equal(narrow.to(weight.dtype), weight)
        weight = narrow if self.bfloat16 else weight.float()
        if padding := -self.out_features % PANEL:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, padding))
        weight = weight.contiguous()
        self._columns = weight.shape[0]
        panels = self._columns // PANEL
        self.panels = empty_weight((panels, self.in_features, PANEL), weight.dtype)
        if self.bfloat16:
            launch(_pack_bfloat16, weight.data_ptr(), self.panels.data_ptr(), panels, self.in_features)
        else:
            self.panels.copy_(weight.view(panels, PANEL, self.in_features).transpose(1, 2))
        self._operand = (self.panels.data_ptr(), self.bfloat16, panels, self.in_features)

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        *batch, depth = x.shape  # x: [..., in_features]
        if x.dtype is not torch.float32 or depth != self.in_features:
            raise ValueError(f"expected float32 [..., {self.in_features}], got {x.dtype} {list(x.shape)}")
        x = x.contiguous()
        rows = x.numel() // depth
        out = x.new_empty(*batch, self._columns)
        threaded = rows * depth * self._columns >= _THREADED_WEIGHTS
        if rows <= _DIRECT_ROWS:
            launch(_stream, x.data_ptr(), out.data_ptr(), rows, *self._operand, threaded=threaded)
        else:
            tiles = x.new_empty(-(-depth // _BLOCK_DEPTH), rows, _BLOCK_DEPTH)
            launch(_pack_rows, x.data_ptr(), tiles.data_ptr(), rows, depth, threaded=threaded)
            launch(_blocked, tiles.data_ptr(), out.data_ptr(), rows, *self._operand, threaded=threaded)
        if self._columns != self.out_features:
            out = out[..., : self.out_features].contiguous()
        return out if bias is None else out.add_(bias)


@worker
def _pack_bfloat16(job: Any) -> None:
    """[panels, PANEL, depth] to [panels, depth, LANES, 2], the word order of `multiply_add`."""
    source, packed, panels, depth = shorts(job[1]), shorts(job[2]), job[3], job[4]
    while True:
        panel = claim(job)
        if panel >= panels:
            return
        base = panel * PANEL * depth
        for start in range(0, depth, 128):
            for column in range(PANEL):
                slot = base + 2 * (column % LANES) + column // LANES
                for k in range(start, min(start + 128, depth)):
                    packed[slot + k * PANEL] = source[base + column * depth + k]


@worker
def _pack_rows(job: Any) -> None:
    """[rows, depth] to [slices, rows, _BLOCK_DEPTH]."""
    x, tiles, rows, depth = floats(job[1]), floats(job[2]), job[3], job[4]
    while True:
        start = claim(job) * _BLOCK_DEPTH
        if start >= depth:
            return
        for row in range(rows):
            for k in range(min(_BLOCK_DEPTH, depth - start)):
                tiles[start * rows + row * _BLOCK_DEPTH + k] = x[row * depth + start + k]


@njit(inline="always")
def _multiply_add(bfloat16: int, shape: Any, c: Any, a: Any, b: Any, accumulate: bool, ahead: Any) -> None:
    if bfloat16:
        multiply_add(True, shape, c, a, b, accumulate, ahead)
    else:
        multiply_add(False, shape, c, a, b, accumulate, ahead)


@worker
def _stream(job: Any) -> None:
    """A few rows: read each panel once, front to back."""
    x, out, rows, weights, bfloat16, panels, depth = job[1], job[2], job[3], job[4], job[5], job[6], job[7]
    step = PANEL * (2 if bfloat16 else 4)
    stride, width = depth * step, widest(rows)
    per_task = width * max(1, _TASK_BYTES // (width * stride))
    while True:
        panel = claim(job) * per_task
        if panel >= panels:
            return
        last = min(panel + per_task, panels)
        while panel < last:
            shape = (rows, width if panel + width <= last else 1, depth)
            a, b = (x, 4 * depth), (weights + panel * stride, step, stride)
            c = (out + 4 * PANEL * panel, 4 * PANEL * panels)
            _multiply_add(bfloat16, shape, c, a, b, False, (b[0] + _PREFETCH_BYTES // min(width, 2), step))
            panel += shape[1]


@worker
def _blocked(job: Any) -> None:
    """Many rows: work on cache-sized blocks, and fetch the next slice of weights meanwhile."""
    x, out, rows, weights, bfloat16, panels, depth = job[1], job[2], job[3], job[4], job[5], job[6], job[7]
    step, out_row = PANEL * (2 if bfloat16 else 4), 4 * PANEL * panels
    tiles = -(-rows // TILE_ROWS)
    short, taller = divmod(rows, tiles)  # even heights, since a low tile waits on its own sums
    row_blocks = -(-tiles // _BLOCK_TILES)
    width = max(1, min(_BLOCK_PANELS, panels // 8))
    groups = -(-panels // width)
    while True:
        task = claim(job)
        if task >= groups * row_blocks:
            return
        block, first_panel = task // groups, task % groups * width
        first_tile, last_tile = block * tiles // row_blocks, (block + 1) * tiles // row_blocks
        last_panel = min(first_panel + width, panels)
        pace = -(-step // (last_tile - first_tile))
        for k in range(0, depth, _BLOCK_DEPTH):
            span = min(_BLOCK_DEPTH, depth - k)
            for panel in range(first_panel, last_panel):
                b = weights + (panel * depth + k) * step
                if panel + 1 < last_panel:
                    following = b + depth * step
                else:
                    following = weights + (first_panel * depth + k + span) * step
                for tile in range(first_tile, last_tile):
                    top = tile * short + min(tile, taller)
                    height = short + (tile < taller)
                    a = (x + 4 * (k * rows + top * _BLOCK_DEPTH), 4 * _BLOCK_DEPTH)
                    c = (out + top * out_row + 4 * PANEL * panel, out_row)
                    ahead = (following + (tile - first_tile) * span * pace, pace)
                    _multiply_add(bfloat16, (height, 1, span), c, a, (b, step, 0), k > 0, ahead)
