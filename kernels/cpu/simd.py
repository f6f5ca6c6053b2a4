"""The vector primitives of the CPU kernels, as Numba intrinsics.

`multiply_add` is the one inner loop behind linear layers and attention. Each output is a single chain
of fused multiply-adds in a fixed order, so a row's result does not depend on the rows beside it. That
makes verifying several tokens bit-identical to decoding them one at a time.
"""

from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, register_jitable

_AVX512 = "+avx512f" in (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES)

LANES = 16 if _AVX512 else 8
PANEL = 2 * LANES  # columns of a tile
_REGISTERS = 32 if _AVX512 else 16
TILE_ROWS = 12 if _AVX512 else 6  # two sums a row, and four registers left for the operands

_UNROLL = 4
_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _WORDS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def cast(typing_context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return cast


floats = _pointer_to(types.float32)
shorts = _pointer_to(types.uint16)
ints = _pointer_to(types.int32)
longs = _pointer_to(types.int64)


@intrinsic
def float_from_bits(typing_context: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], _F32)

    return types.float32(types.int32), emit


@njit(inline="always")
def exp(x: Any) -> Any:
    """float32 e**x to about one unit in the last place, in a form that LLVM vectorises."""
    f = np.float32
    x = min(max(x, f(-87.0)), f(88.0))
    n = np.floor(x * f(1.4426950408889634) + f(0.5))
    r = (x - n * f(0.693359375)) + n * f(2.1219444005469057e-4)  # x - n ln 2, with ln 2 in two parts
    series = f(1 / 720) + r * f(1 / 5040)
    series = f(1 / 24) + r * (f(1 / 120) + r * series)
    series = f(1 / 2) + r * (f(1 / 6) + r * series)
    return (f(1) + r * (f(1) + r * series)) * float_from_bits(np.int32((np.int32(n) + 127) << 23))


@register_jitable
def widest(rows: int) -> int:
    """How many panels fit in the registers at once. Reading several streams raises memory throughput."""
    return 4 if 4 * rows <= TILE_ROWS else 2 if 4 * rows + 6 <= _REGISTERS else 1


def _emit_tile(builder: Any, rows: int, panels: int, bfloat16: bool, operands: list[Any]) -> None:
    c, c_row, a, a_row, b, b_step, b_panel, depth, accumulate, ahead, ahead_step = operands
    b_step = _I64(4 * LANES) if bfloat16 else b_step  # a constant folds into the instructions
    fma = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_FLOATS, [_FLOATS] * 3), f"llvm.fmuladd.v{LANES}f32"
    )
    prefetch = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32]),
        "llvm.prefetch.p0",
    )

    def at(kind: Any, base: Any, *steps: tuple[Any, Any]) -> Any:
        pointer = builder.inttoptr(base, cgutils.voidptr_t)
        for count, size in steps:
            pointer = builder.gep(
                pointer, [builder.mul(_I64(count) if isinstance(count, int) else count, size)]
            )
        return builder.bitcast(pointer, kind.as_pointer())

    def load_panel(panel: int, k: Any, offset: int) -> list[Any]:
        if not bfloat16 or not 4 * LANES * offset % 64:  # once for each cache line
            upcoming = at(ir.IntType(8), ahead, (k, ahead_step), (panel, b_panel), (offset, ahead_step))
            builder.call(prefetch, [upcoming, _I32(0), _I32(3 if panels > 1 else 2), _I32(1)])
        place = ((panel, b_panel), (k, b_step), (offset, b_step))
        if not bfloat16:
            return [builder.load(at(_FLOATS, b, *place, (half, vector)), align=4) for half in (0, 1)]
        pairs = builder.load(at(_WORDS, b, *place), align=4)
        low, high = builder.shl(pairs, _WORDS([16] * LANES)), builder.and_(pairs, _WORDS([-65536] * LANES))
        return [builder.bitcast(low, _FLOATS), builder.bitcast(high, _FLOATS)]

    def step(k: Any, offset: int) -> None:
        columns = [half for panel in range(panels) for half in load_panel(panel, k, offset)]
        for row in range(rows):
            scalar = builder.load(at(_F32, a, (row, a_row), (k, _I64(4)), (offset, _I64(4))))
            single = builder.insert_element(_FLOATS(None), scalar, _I32(0))
            spread = builder.shuffle_vector(single, single, _WORDS(None))
            for column, weights in enumerate(columns):
                total = sums[row, column]
                builder.store(builder.call(fma, [spread, weights, builder.load(total)]), total)

    vector = _I64(4 * LANES)
    cells = list(product(range(rows), range(2 * panels)))
    sums = {cell: cgutils.alloca_once_value(builder, _FLOATS(None)) for cell in cells}
    with builder.if_then(builder.icmp_signed("!=", accumulate, _I64(0))):
        for (row, column), total in sums.items():
            builder.store(builder.load(at(_FLOATS, c, (row, c_row), (column, vector)), align=4), total)

    unrolled = builder.and_(depth, _I64(-_UNROLL)) if bfloat16 else _I64(0)
    if bfloat16:
        with cgutils.for_range_slice(builder, _I64(0), unrolled, _I64(_UNROLL)) as (k, _):
            for offset in range(_UNROLL):
                step(k, offset)
    with cgutils.for_range_slice(builder, unrolled, depth, _I64(1)) as (k, _):
        step(k, 0)

    for (row, column), total in sums.items():
        builder.store(builder.load(total), at(_FLOATS, c, (row, c_row), (column, vector)), align=4)


def _tile_function(module: Any, rows: int, panels: int, bfloat16: bool) -> Any:
    """One tile shape as a function of its own, so that it has every register to itself."""
    name = f"foredraft_tile_{rows}x{panels}_{'bf16' if bfloat16 else 'f32'}"
    if name not in module.globals:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_I64] * 11), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        _emit_tile(builder, rows, panels, bfloat16, list(function.args))
        builder.ret_void()
    return module.globals[name]


@intrinsic(prefer_literal=True)
def multiply_add(
    typing_context: Any, bfloat16: Any, shape: Any, c: Any, a: Any, b: Any, accumulate: Any, ahead: Any
) -> Any:
    """C[rows, panels * PANEL] = A[rows, depth] @ B[depth, panels * PANEL], added to C if `accumulate`.

    `shape` is (rows, panels, depth), with rows up to TILE_ROWS and panels either 1 or `widest(rows)`.
    Operands are an address and strides in bytes: `c` and `a` are (address, row), `b`
    is (address, step, panel), and `ahead` is an (address, step) to prefetch along. With the constant
    `bfloat16`, a step of B is LANES words, each holding columns i (low half) and LANES + i (high half).
    """
    if not isinstance(bfloat16, types.BooleanLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (height, width, depth), c, a, b, ahead = (
            cgutils.unpack_tuple(builder, arguments[i]) for i in (1, 2, 3, 4, 6)
        )
        operands = [*c, *a, *b, depth, builder.zext(arguments[5], _I64), *ahead]
        done = builder.append_basic_block("done")
        switch = builder.switch(builder.add(builder.mul(height, _I64(8)), width), done)
        for rows in range(1, TILE_ROWS + 1):
            for panels in sorted({1, widest(rows)}):
                case = builder.append_basic_block(f"tile{rows}x{panels}")
                switch.add_case(_I64(8 * rows + panels), case)
                builder.position_at_end(case)
                builder.call(_tile_function(builder.module, rows, panels, bfloat16.literal_value), operands)
                builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    pair, triple = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 3)
    return types.void(bfloat16, triple, pair, pair, triple, types.boolean, pair), emit
