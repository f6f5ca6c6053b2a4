"""Gather rows of hidden states into a send buffer in one launch, and unpack them on the other side.

A source is the hidden states of one of the target's layers. A packed row holds one token's features from
every source, side by side. In 8 bits, each source's part is first divided by a scale of its own:

    full precision   | source 0 | source 1 | ... |
    8 bits           | codes of source 0 | codes of source 1 | ... | one float32 scale a source |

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
BLOCK = 1024  # the columns that a kernel handles at a time
WARPS = 4

_SCALE_BYTES = 4
_SMALLEST_SCALE = 1e-30  # keeps a row of zeros from being divided by zero


def packed_row_bytes(sources: int, width: int, dtype: torch.dtype, eight_bit: bool) -> int:
    """The size of one token's packed features."""
    if eight_bit:
        return sources * (width + _SCALE_BYTES)
    return sources * width * dtype.itemsize


def pack(sources: Sequence[Tensor], rows: Tensor, eight_bit: bool) -> Tensor:
    """Pack the given `rows` of `sources`, each [tokens, width], as uint8 [len(rows), packed_row_bytes]."""
    first = sources[0]
    width = first.shape[1]
    if any(source.shape[1] != width or source.dtype != first.dtype for source in sources):
        raise ValueError("the hidden states must share one width and dtype")
    if eight_bit and width % _SCALE_BYTES != 0:  # the scales would not be aligned
        raise ValueError(f"8-bit transfer needs a hidden size that is a multiple of 4, not {width}")
    if first.is_cpu:
        return pack_reference(sources, rows, eight_bit)
    return pack_triton(sources, rows, eight_bit)


def unpack(packed: Tensor, sources: int, width: int, dtype: torch.dtype, eight_bit: bool) -> Tensor:
    """Turn what `pack` wrote back into hidden states [sources, rows, width]."""
    if packed.is_cpu:
        return unpack_reference(packed, sources, width, dtype, eight_bit)
    return unpack_triton(packed, sources, width, dtype, eight_bit)


def pack_reference(sources: Sequence[Tensor], rows: Tensor, eight_bit: bool) -> Tensor:
    """`pack` in PyTorch."""
    selected = [source.index_select(0, rows) for source in sources]
    values = torch.stack(selected, dim=1)  # [rows, sources, width]
    if not eight_bit:
        return values.flatten(1).view(torch.uint8)
    peaks = values.abs().amax(-1, keepdim=True).float()  # [rows, sources, 1]
    scales = (peaks * (1 / E4M3_MAX)).clamp(min=_SMALLEST_SCALE)
    codes = (values / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    code_bytes = codes.flatten(1).view(torch.uint8)
    scale_bytes = scales.flatten(1).view(torch.uint8)
    return torch.cat([code_bytes, scale_bytes], dim=1)


def unpack_reference(packed: Tensor, sources: int, width: int, dtype: torch.dtype, eight_bit: bool) -> Tensor:
    """`unpack` in PyTorch."""
    if not eight_bit:
        return packed.view(dtype).view(-1, sources, width).transpose(0, 1)
    scales_start = sources * width
    codes = packed[:, :scales_start].view(torch.float8_e4m3fn).unflatten(1, (sources, width))
    scales = packed[:, scales_start:].view(torch.float32)  # [rows, sources]
    values: Tensor = codes.float() * scales[..., None]  # [rows, sources, width]
    return values.to(dtype).transpose(0, 1)


def pack_triton(sources: Sequence[Tensor], rows: Tensor, eight_bit: bool) -> Tensor:
    """`pack` in one Triton launch."""
    sources = tuple(source if source.stride(1) == 1 else source.contiguous() for source in sources)
    strides = tuple(source.stride(0) for source in sources)
    width = sources[0].shape[1]
    row_bytes = packed_row_bytes(len(sources), width, sources[0].dtype, eight_bit)
    packed = rows.new_empty(len(rows), row_bytes, dtype=torch.uint8)
    if len(rows) > 0:
        grid = (len(rows),)
        pack_kernel[grid](sources, strides, rows, packed, width, eight_bit, BLOCK, num_warps=WARPS)
    return packed


def unpack_triton(packed: Tensor, sources: int, width: int, dtype: torch.dtype, eight_bit: bool) -> Tensor:
    """`unpack` in one Triton launch."""
    out = packed.new_empty(sources, len(packed), width, dtype=dtype)
    if len(packed) > 0:
        grid = (len(packed), sources)
        unpack_kernel[grid](packed, out, sources, width, eight_bit, BLOCK, num_warps=WARPS)
    return out


# A Triton kernel can read only those globals that are `tl.constexpr`.
_LARGEST_VALUE = tl.constexpr(E4M3_MAX)
_SCALE_SIZE = tl.constexpr(_SCALE_BYTES)
_SCALE_FLOOR = tl.constexpr(_SMALLEST_SCALE)

# E4M3 has a sign bit, 4 bits of exponent with a bias of 7, and 3 of mantissa. float32 has 1, 8 (127) and 23.
_SIGN_BIT = tl.constexpr(0x80)
_MAGNITUDE_BITS = tl.constexpr(0x7F)
_DROPPED_BITS = tl.constexpr(23 - 3)
_JUST_UNDER_HALF = tl.constexpr(2**19 - 1)  # of E4M3's last place, in the dropped bits
_BIAS_DIFFERENCE = tl.constexpr((127 - 7) << 3)  # in the exponent's place in a code
_SMALLEST_NORMAL = tl.constexpr(2.0**-6)
_SMALLEST_NORMAL_CODE = tl.constexpr(8)
_SUBNORMAL_STEP = tl.constexpr(2.0**-9)


@triton.jit
def _encode(values: tl.tensor) -> tl.tensor:
    """Round float32 values to the nearest E4M3 codes, with ties to even."""
    sign = (values.to(tl.int32, bitcast=True) >> 24) & _SIGN_BIT
    magnitude = tl.minimum(tl.abs(values), _LARGEST_VALUE)
    bits = magnitude.to(tl.int32, bitcast=True)
    last_kept_bit = (bits >> _DROPPED_BITS) & 1
    rounded = (bits + _JUST_UNDER_HALF + last_kept_bit) >> _DROPPED_BITS
    normal = rounded - _BIAS_DIFFERENCE
    # Beside 2**14, a float32's last place is worth one subnormal step, so the addition does the rounding.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    return (sign | tl.where(magnitude < _SMALLEST_NORMAL, subnormal, normal)).to(tl.uint8)


@triton.jit
def _decode(codes: tl.tensor) -> tl.tensor:
    """The float32 values of E4M3 codes."""
    unsigned = codes.to(tl.int32) & _MAGNITUDE_BITS
    normal = ((unsigned + _BIAS_DIFFERENCE) << _DROPPED_BITS).to(tl.float32, bitcast=True)
    subnormal = unsigned.to(tl.float32) * _SUBNORMAL_STEP
    magnitude = tl.where(unsigned < _SMALLEST_NORMAL_CODE, subnormal, normal)
    is_negative = codes > _MAGNITUDE_BITS
    return tl.where(is_negative, -magnitude, magnitude)


@triton.jit
def _scale_of(row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The divisor that takes the largest magnitude in a row to the largest value of E4M3."""
    block = tl.arange(0, BLOCK)
    peaks = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        values = tl.load(row + start + block, mask=start + block < WIDTH, other=0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.abs(values))
    return tl.maximum(tl.max(peaks, 0) * (1 / _LARGEST_VALUE), _SCALE_FLOOR)


@triton.jit
def pack_kernel(
    sources: tl.tuple,  # each [tokens, WIDTH]
    strides: tl.tuple,  # each source's distance from one token to the next
    rows: tl.tensor,  # [rows]: the tokens to pack
    packed: tl.tensor,  # uint8 [rows, packed_row_bytes]
    WIDTH: tl.constexpr,
    EIGHT_BIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write one packed row in each program."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(rows + row).to(tl.int64)
    block = tl.arange(0, BLOCK)
    for part in tl.static_range(len(sources)):
        features = sources[part] + token * strides[part]
        if EIGHT_BIT:
            codes = packed + row * (len(sources) * (WIDTH + _SCALE_SIZE))
            scale = _scale_of(features, WIDTH, BLOCK)
            scales = (codes + len(sources) * WIDTH).to(tl.pointer_type(tl.float32))
            tl.store(scales + part, scale)
            for start in range(0, WIDTH, BLOCK):
                inside = start + block < WIDTH
                values = tl.load(features + start + block, mask=inside, other=0.0).to(tl.float32)
                scaled = tl.div_rn(values, scale)
                tl.store(codes + part * WIDTH + start + block, _encode(scaled), mask=inside)
        else:
            out = packed.to(features.dtype) + (row * len(sources) + part) * WIDTH
            for start in range(0, WIDTH, BLOCK):
                inside = start + block < WIDTH
                tl.store(out + start + block, tl.load(features + start + block, mask=inside), mask=inside)


@triton.jit
def unpack_kernel(
    packed: tl.tensor,  # uint8 [rows, packed_row_bytes]
    out: tl.tensor,  # [SOURCES, rows, WIDTH]
    SOURCES: tl.constexpr,
    WIDTH: tl.constexpr,
    EIGHT_BIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Unpack one source's part of one row in each program."""
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1).to(tl.int64)
    out_row = out + (part * tl.num_programs(0) + row) * WIDTH
    block = tl.arange(0, BLOCK)
    for start in range(0, WIDTH, BLOCK):
        inside = start + block < WIDTH
        if EIGHT_BIT:
            codes = packed + row * (SOURCES * (WIDTH + _SCALE_SIZE))
            scales = (codes + SOURCES * WIDTH).to(tl.pointer_type(tl.float32))
            scale = tl.load(scales + part)
            values = _decode(tl.load(codes + part * WIDTH + start + block, mask=inside, other=0)) * scale
        else:
            features = packed.to(out.dtype) + (row * SOURCES + part) * WIDTH
            values = tl.load(features + start + block, mask=inside)
        tl.store(out_row + start + block, values.to(out.dtype.element_ty), mask=inside)
