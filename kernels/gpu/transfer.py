"""Gather rows of hidden states into a send buffer in one launch, and the inverse.

A packed row holds one token's features from each source tensor, side by side. As 8-bit floats, each source's
part is divided by its own scale, and the float32 scales close the row.

The 8-bit format is always OCP E4M3, which gfx950 and sm_90 use. gfx942's own is E4M3 FNUZ, in which the same
byte means half as much and negative zero means NaN. So the kernels convert with integer arithmetic, and
every kind of node writes and reads the same bytes.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

E4M3_MAX = 448.0
BLOCK = 1024
WARPS = 4
_SMALLEST_SCALE = 1e-30


def packed_row_bytes(sources: int, width: int, dtype: torch.dtype, eight_bit: bool) -> int:
    return sources * (width + 4 if eight_bit else width * dtype.itemsize)


def pack_reference(sources: Sequence[Tensor], rows: Tensor, eight_bit: bool) -> Tensor:
    values = torch.stack(
        [source.index_select(0, rows) for source in sources], dim=1
    )  # [rows, sources, width]
    if not eight_bit:
        return values.flatten(1).view(torch.uint8)
    scales = (values.abs().amax(-1, keepdim=True).float() * (1 / E4M3_MAX)).clamp(min=_SMALLEST_SCALE)
    codes = (values / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return torch.cat([codes.flatten(1).view(torch.uint8), scales.flatten(1).view(torch.uint8)], dim=1)


def unpack_reference(packed: Tensor, sources: int, width: int, dtype: torch.dtype, eight_bit: bool) -> Tensor:
    if not eight_bit:
        return packed.view(dtype).view(-1, sources, width).transpose(0, 1)
    codes = packed[:, : sources * width].view(torch.float8_e4m3fn).unflatten(1, (sources, width))
    scales = packed[:, sources * width :].view(torch.float32)
    values: Tensor = codes.float() * scales[..., None]
    return values.to(dtype).transpose(0, 1)


def pack(sources: Sequence[Tensor], rows: Tensor, eight_bit: bool) -> Tensor:
    """uint8 [len(rows), packed_row_bytes] from `sources`, each [tokens, width]."""
    first = sources[0]
    if any(source.shape[1] != first.shape[1] or source.dtype != first.dtype for source in sources):
        raise ValueError("the hidden states must share one width and dtype")
    if eight_bit and first.shape[1] % 4:
        raise ValueError(f"8-bit transfer needs a hidden size that is a multiple of 4, not {first.shape[1]}")
    return (pack_reference if first.is_cpu else pack_triton)(sources, rows, eight_bit)


def unpack(packed: Tensor, sources: int, width: int, dtype: torch.dtype, eight_bit: bool) -> Tensor:
    """[sources, rows, width] from what `pack` wrote."""
    return (unpack_reference if packed.is_cpu else unpack_triton)(packed, sources, width, dtype, eight_bit)


def pack_triton(sources: Sequence[Tensor], rows: Tensor, eight_bit: bool) -> Tensor:
    sources = tuple(source if source.stride(1) == 1 else source.contiguous() for source in sources)
    width, dtype = sources[0].shape[1], sources[0].dtype
    packed = rows.new_empty(
        len(rows), packed_row_bytes(len(sources), width, dtype, eight_bit), dtype=torch.uint8
    )
    strides = tuple(source.stride(0) for source in sources)
    if len(rows):
        pack_kernel[(len(rows),)](sources, strides, rows, packed, width, eight_bit, BLOCK, num_warps=WARPS)
    return packed


def unpack_triton(packed: Tensor, sources: int, width: int, dtype: torch.dtype, eight_bit: bool) -> Tensor:
    out = packed.new_empty(sources, len(packed), width, dtype=dtype)
    if len(packed):
        unpack_kernel[(len(packed), sources)](packed, out, sources, width, eight_bit, BLOCK, num_warps=WARPS)
    return out


@triton.jit
def _encode(x):  # type: ignore[no-untyped-def]
    """float32 to the nearest E4M3 code, ties to even."""
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Beside 2**14, a float32's last place is worth 2**-9, the step between E4M3's subnormals.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    return (sign | tl.where(size < 0.015625, subnormal, normal)).to(tl.uint8)


@triton.jit
def _decode(code):  # type: ignore[no-untyped-def]
    size = code.to(tl.int32) & 0x7F
    normal = ((size + (120 << 3)) << 20).to(tl.float32, bitcast=True)
    value = tl.where(size < 8, size.to(tl.float32) * 0.001953125, normal)
    return tl.where(code > 0x7F, -value, value)


@triton.jit
def pack_kernel(  # type: ignore[no-untyped-def]
    sources, strides, rows, packed, WIDTH: tl.constexpr, EIGHT_BIT: tl.constexpr, BLOCK: tl.constexpr
):
    """One program a packed row."""
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + index).to(tl.int64)
    block = tl.arange(0, BLOCK)
    for part in tl.static_range(len(sources)):
        source = sources[part] + row * strides[part]
        if EIGHT_BIT:
            out = packed + index * (len(sources) * (WIDTH + 4))
            peak = tl.zeros([BLOCK], tl.float32)
            for start in range(0, WIDTH, BLOCK):
                values = tl.load(source + start + block, start + block < WIDTH, 0.0).to(tl.float32)
                peak = tl.maximum(peak, tl.abs(values))
            scale = tl.maximum(tl.max(peak, 0) * (1 / 448.0), 1e-30)
            tl.store((out + len(sources) * WIDTH).to(tl.pointer_type(tl.float32)) + part, scale)
            for start in range(0, WIDTH, BLOCK):
                inside = start + block < WIDTH
                values = tl.load(source + start + block, inside, 0.0).to(tl.float32)
                tl.store(out + part * WIDTH + start + block, _encode(tl.div_rn(values, scale)), inside)
        else:
            out = packed.to(source.dtype) + (index * len(sources) + part) * WIDTH
            for start in range(0, WIDTH, BLOCK):
                inside = start + block < WIDTH
                tl.store(out + start + block, tl.load(source + start + block, inside), inside)


@triton.jit
def unpack_kernel(  # type: ignore[no-untyped-def]
    packed, out, SOURCES: tl.constexpr, WIDTH: tl.constexpr, EIGHT_BIT: tl.constexpr, BLOCK: tl.constexpr
):
    """One program a row and source."""
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    into = out + (part * tl.num_programs(0) + index) * WIDTH
    block = tl.arange(0, BLOCK)
    for start in range(0, WIDTH, BLOCK):
        inside = start + block < WIDTH
        if EIGHT_BIT:
            row = packed + index * (SOURCES * (WIDTH + 4))
            scale = tl.load((row + SOURCES * WIDTH).to(tl.pointer_type(tl.float32)) + part)
            values = _decode(tl.load(row + part * WIDTH + start + block, inside, 0)) * scale
        else:
            values = tl.load(packed.to(out.dtype) + (index * SOURCES + part) * WIDTH + start + block, inside)
        tl.store(into + start + block, values.to(out.dtype.element_ty), inside)
