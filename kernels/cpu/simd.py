"""`multiply_add`, the one inner loop behind linear layers and attention, written as LLVM vector code.

It computes one tile of a matrix product C = A @ B. A tile is as much of C as fits in the vector registers:
up to TILE_ROWS rows, by one or more panels of PANEL columns. Each step along the depth loads one row of B,
and adds it to every row of the tile, multiplied by that row's element of A.

Each output is thus a single chain of multiply-adds in a fixed order, so a row's result does not depend on the
rows beside it. That makes verifying several tokens bit-identical to decoding them one at a time.

A step reads one 32-bit word from each row of A. The *form* of a product says what that word and B hold:

    FLOAT32    One float32, times float32s.
    WIDENED    One float32, times bfloat16s. Word i of B has column i in its low half and LANES + i above.
    BFLOAT16   Two bfloat16s of the depth, times two for each column. One instruction does both products.
    INT8       Two int16s of the depth, times two int8s for each column. C then holds int32s.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, register_jitable

from foredraft.kernels.cpu.pointers import FLOAT_BYTES, Emitter

_CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_AVX512 = "+avx512f" in _CPU_FEATURES

FLOAT32 = 0
WIDENED = 1
BFLOAT16 = 2
INT8 = 3

# Whether BFLOAT16 can run, and is faster than WIDENED. Only AMD's processors have SSE4a. Intel's have the
# bfloat16 instruction too, but start so few of them a cycle that float32 is as fast.
HAS_FAST_BFLOAT16 = _AVX512 and "+avx512bf16" in _CPU_FEATURES and "+sse4a" in _CPU_FEATURES

LANES = 16 if _AVX512 else 8  # the floats in a vector register
PANEL = 2 * LANES  # the columns of a panel: two vectors
TILE_ROWS = 12 if _AVX512 else 6  # two sums a row, and four registers left for the operands

_REGISTERS = 32 if _AVX512 else 16
_VECTOR_BYTES = FLOAT_BYTES * LANES
_CACHE_LINE_BYTES = 64
_UNROLL = 4  # the steps in one turn of the loop over a layer's packed weights
_PANELS_RADIX = 8  # more than any tile's panels, so that `rows * _PANELS_RADIX + panels` names one shape

_BYTE = ir.IntType(8)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_FLOAT = ir.FloatType()
_FLOAT_VECTOR = ir.VectorType(_FLOAT, LANES)
_WORD_VECTOR = ir.VectorType(_I32, LANES)
_INT8_PAIRS = ir.VectorType(_BYTE, 2 * LANES)
_INT16_PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)
_INT32_PAIRS = ir.VectorType(_I32, 2 * LANES)

# The arguments of `llvm.prefetch`.
_FOR_READING = _I32(0)
_INTO_L1 = _I32(3)
_INTO_L2 = _I32(2)
_DATA_CACHE = _I32(1)


@register_jitable
def widest(rows: int) -> int:
    """The most panels that a tile of this many rows can have.

    A wider tile reads several streams of weights at once, which raises memory throughput.
    """
    if 4 * rows <= TILE_ROWS:
        return 4
    if 4 * rows + 6 <= _REGISTERS:  # four sums a row, and six registers for the operands
        return 2
    return 1


@register_jitable
def step_bytes(form: int) -> int:
    """The size of one step of a panel of B."""
    if form in (WIDENED, INT8):
        return _VECTOR_BYTES
    return 2 * _VECTOR_BYTES


@intrinsic(prefer_literal=True)
def multiply_add(
    typing_context: Context,
    form: types.Type,
    shape: types.Type,
    c: types.Type,
    a: types.Type,
    b: types.Type,
    accumulate: types.Type,
    ahead: types.Type,
) -> tuple[Signature, Emitter] | None:
    """Set C[rows, panels * PANEL] to A[rows, depth] @ B[depth, panels * PANEL], in compiled code only.

    All strides are in bytes.

    Args:
        form: A constant, which is one of the four forms.
        shape: (rows, panels, steps), with rows up to TILE_ROWS, and panels either 1 or `widest(rows)`.
        c: (address, row stride).
        a: (address, row stride).
        b: (address, step stride, panel stride). Only FLOAT32 takes another stride than `step_bytes`.
        accumulate: Whether to add the product to what C holds.
        ahead: (address, step stride) of memory to prefetch along the way.
    """
    if not isinstance(form, types.IntegerLiteral | types.BooleanLiteral):
        return None

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        _, shape, c, a, b, accumulate, ahead = arguments
        rows, panels, depth = cgutils.unpack_tuple(builder, shape)
        operands = _Operands._make(
            [
                *cgutils.unpack_tuple(builder, c),
                *cgutils.unpack_tuple(builder, a),
                *cgutils.unpack_tuple(builder, b),
                depth,
                builder.zext(accumulate, _I64),
                *cgutils.unpack_tuple(builder, ahead),
            ]
        )
        _emit_choice_of_tile(builder, rows, panels, int(form.literal_value), operands)
        return context.get_dummy_value()

    pair = types.UniTuple(types.int64, 2)
    triple = types.UniTuple(types.int64, 3)
    return types.void(form, triple, pair, pair, triple, types.boolean, pair), emit


class _Tile(NamedTuple):
    """What is fixed when a tile's function is compiled."""

    rows: int
    panels: int
    form: int


class _Operands(NamedTuple):
    """What a tile's function is called with, all as 64-bit integers."""

    c: ir.Value
    c_row_stride: ir.Value
    a: ir.Value
    a_row_stride: ir.Value
    b: ir.Value
    b_step_stride: ir.Value
    b_panel_stride: ir.Value
    depth: ir.Value
    accumulate: ir.Value
    ahead: ir.Value
    ahead_step_stride: ir.Value


def _emit_choice_of_tile(
    builder: ir.IRBuilder, rows: ir.Value, panels: ir.Value, form: int, operands: _Operands
) -> None:
    """Emit a switch that calls the function for the shape, which is known only at run time."""
    done = builder.append_basic_block("done")
    shape_number = builder.add(builder.mul(rows, _I64(_PANELS_RADIX)), panels)
    switch = builder.switch(shape_number, done)
    for tile_rows in range(1, TILE_ROWS + 1):
        for tile_panels in sorted({1, widest(tile_rows)}):
            case = builder.append_basic_block(f"tile{tile_rows}x{tile_panels}")
            switch.add_case(_I64(tile_rows * _PANELS_RADIX + tile_panels), case)
            builder.position_at_end(case)
            function = _tile_function(builder.module, _Tile(tile_rows, tile_panels, form))
            builder.call(function, operands)
            builder.branch(done)
    builder.position_at_end(done)


def _tile_function(module: ir.Module, tile: _Tile) -> ir.Function:
    """The function for one shape of tile. It is never inlined, so that it has every register to itself."""
    name = f"foredraft_tile_{tile.rows}x{tile.panels}_form{tile.form}"
    if name not in module.globals:
        parameters = [_I64] * len(_Operands._fields)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        _TileEmitter(builder, tile, _Operands._make(function.args)).emit()
        builder.ret_void()
    return module.globals[name]


class _TileEmitter:
    """Writes the body of one tile's function.

    Python's loops here run at compile time and come out unrolled. Only the loop along the depth remains.
    """

    def __init__(self, builder: ir.IRBuilder, tile: _Tile, operands: _Operands) -> None:
        self._builder = builder
        self._tile = tile
        self._operands = operands
        prefetch_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        self._prefetch = cgutils.get_or_insert_function(builder.module, prefetch_type, "llvm.prefetch.p0")
        # One variable for each vector of the tile, starting at zero. LLVM keeps them in registers.
        self._sums: dict[tuple[int, int], ir.Value] = {}
        for row, vector in product(range(tile.rows), range(2 * tile.panels)):
            self._sums[row, vector] = cgutils.alloca_once_value(builder, _FLOAT_VECTOR(None))

    def emit(self) -> None:
        builder = self._builder
        accumulates = builder.icmp_signed("!=", self._operands.accumulate, _I64(0))
        with builder.if_then(accumulates):
            for (row, vector), total in self._sums.items():
                builder.store(builder.load(self._pointer_into_c(row, vector), align=FLOAT_BYTES), total)
        self._loop_over_depth()
        for (row, vector), total in self._sums.items():
            builder.store(builder.load(total), self._pointer_into_c(row, vector), align=FLOAT_BYTES)

    def _loop_over_depth(self) -> None:
        builder = self._builder
        depth = self._operands.depth
        unrolled_depth = _I64(0)
        if self._tile.form != FLOAT32:
            unrolled_depth = builder.and_(depth, _I64(-_UNROLL))  # rounded down to a multiple
            with cgutils.for_range_slice(builder, _I64(0), unrolled_depth, _I64(_UNROLL)) as (k, _):
                for offset in range(_UNROLL):
                    self._step(k, offset)
        with cgutils.for_range_slice(builder, unrolled_depth, depth, _I64(1)) as (k, _):
            self._step(k, offset=0)

    def _step(self, k: ir.Value, offset: int) -> None:
        """Add the outer product of column `k + offset` of A and that row of B to the sums."""
        builder = self._builder
        b_vectors: list[ir.Value] = []
        for panel in range(self._tile.panels):
            self._prefetch_ahead(panel, k, offset)
            b_vectors += self._load_from_b(panel, k, offset)
        for row in range(self._tile.rows):
            a_vector = self._broadcast_from_a(row, k, offset)
            for vector, b_vector in enumerate(b_vectors):
                total = self._sums[row, vector]
                builder.store(self._add_product(builder.load(total), a_vector, b_vector), total)

    def _add_product(self, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        """`total + a * b`. All three are typed as vectors of float32, whatever their bits stand for."""
        if self._tile.form == BFLOAT16:
            return _add_bfloat16_pairs(self._builder, total, a, b)
        if self._tile.form == INT8:
            return _add_int16_pairs(self._builder, total, a, b)
        return _call(self._builder, f"llvm.fmuladd.v{LANES}f32", _FLOAT_VECTOR, [a, b, total])

    def _prefetch_ahead(self, panel: int, k: ir.Value, offset: int) -> None:
        form = self._tile.form
        if offset * step_bytes(form) % _CACHE_LINE_BYTES:  # the step before has asked for this line
            return
        operands = self._operands
        lines = 2 if form == BFLOAT16 else 1
        for line in range(lines):
            upcoming = self._pointer(
                _BYTE,
                operands.ahead,
                (k, operands.ahead_step_stride),
                (_I64(panel), operands.b_panel_stride),
                (_I64(offset), operands.ahead_step_stride),
                (_I64(line), _I64(_CACHE_LINE_BYTES)),
            )
            cache_level = _INTO_L1 if self._tile.panels > 1 else _INTO_L2
            self._builder.call(self._prefetch, [upcoming, _FOR_READING, cache_level, _DATA_CACHE])

    def _load_from_b(self, panel: int, k: ir.Value, offset: int) -> list[ir.Value]:
        """One step of one panel, as two vectors that have a word for each column."""
        builder = self._builder
        operands = self._operands
        form = self._tile.form
        # A constant stride folds into the instructions.
        step_stride = operands.b_step_stride if form == FLOAT32 else _I64(step_bytes(form))
        place = [(_I64(panel), operands.b_panel_stride), (k, step_stride), (_I64(offset), step_stride)]
        if form == WIDENED:
            words = builder.load(self._pointer(_WORD_VECTOR, operands.b, *place), align=FLOAT_BYTES)
            # A bfloat16 is the high half of the float32 that has the same value.
            low = builder.shl(words, _WORD_VECTOR([16] * LANES))
            high = builder.and_(words, _WORD_VECTOR([~0xFFFF] * LANES))
            return [builder.bitcast(low, _FLOAT_VECTOR), builder.bitcast(high, _FLOAT_VECTOR)]

        stored_type = _INT8_PAIRS if form == INT8 else _FLOAT_VECTOR
        vectors = []
        for half in range(2):
            pointer = self._pointer(
                stored_type, operands.b, *place, (_I64(half), _I64(step_bytes(form) // 2))
            )
            vector = builder.load(pointer, align=FLOAT_BYTES)
            if form == INT8:
                vector = builder.bitcast(builder.sext(vector, _INT16_PAIRS), _FLOAT_VECTOR)
            vectors.append(vector)
        return vectors

    def _broadcast_from_a(self, row: int, k: ir.Value, offset: int) -> ir.Value:
        """A[row, k + offset] in every lane of a vector."""
        builder = self._builder
        pointer = self._pointer(
            _FLOAT,
            self._operands.a,
            (_I64(row), self._operands.a_row_stride),
            (k, _I64(FLOAT_BYTES)),
            (_I64(offset), _I64(FLOAT_BYTES)),
        )
        in_first_lane = builder.insert_element(_FLOAT_VECTOR(None), builder.load(pointer), _I32(0))
        return builder.shuffle_vector(in_first_lane, in_first_lane, _WORD_VECTOR(None))

    def _pointer_into_c(self, row: int, vector: int) -> ir.Value:
        return self._pointer(
            _FLOAT_VECTOR,
            self._operands.c,
            (_I64(row), self._operands.c_row_stride),
            (_I64(vector), _I64(_VECTOR_BYTES)),
        )

    def _pointer(self, element: ir.Type, address: ir.Value, *moves: tuple[ir.Value, ir.Value]) -> ir.Value:
        """A pointer to an `element` that lies past `address` by each (count, stride) of `moves`."""
        builder = self._builder
        pointer = builder.inttoptr(address, cgutils.voidptr_t)
        for count, stride in moves:
            pointer = builder.gep(pointer, [builder.mul(count, stride)])
        return builder.bitcast(pointer, element.as_pointer())


class _BFloat16Type(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16_PAIRS = ir.VectorType(_BFloat16Type(), 2 * LANES)


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: list[ir.Value]) -> ir.Value:
    """Call the LLVM intrinsic of this name."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _add_bfloat16_pairs(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Add to each float32 of `total` the two products of its word's bfloat16s in `a` and `b`."""
    pairs = [builder.bitcast(b, _BFLOAT16_PAIRS), builder.bitcast(a, _BFLOAT16_PAIRS)]
    return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOAT_VECTOR, [total, *pairs])


def _add_int16_pairs(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Add to each int32 of `total` the two products of its word's int16s in `a` and `b`."""
    pairs = [builder.bitcast(a, _INT16_PAIRS), builder.bitcast(b, _INT16_PAIRS)]
    if _AVX512 and "+avx512bw" in _CPU_FEATURES:
        sums = _call(builder, "llvm.x86.avx512.pmaddw.d.512", _WORD_VECTOR, pairs)
    elif not _AVX512 and "+avx2" in _CPU_FEATURES:
        sums = _call(builder, "llvm.x86.avx2.pmadd.wd", _WORD_VECTOR, pairs)
    else:
        products = builder.mul(*[builder.sext(pair, _INT32_PAIRS) for pair in pairs])
        even = builder.shuffle_vector(products, products, _WORD_VECTOR(list(range(0, 2 * LANES, 2))))
        odd = builder.shuffle_vector(products, products, _WORD_VECTOR(list(range(1, 2 * LANES, 2))))
        sums = builder.add(even, odd)
    return builder.bitcast(builder.add(builder.bitcast(total, _WORD_VECTOR), sums), _FLOAT_VECTOR)
