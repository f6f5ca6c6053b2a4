"""Turn the integers that a worker is given back into pointers and floats, in compiled code only."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

FLOAT_BYTES = 4
INT_BYTES = 4

_Element = TypeVar("_Element")

# A Numba intrinsic is a function that is called once, at compile time, with the types of its arguments. It
# returns a signature, and an emitter that writes the LLVM instructions which take the place of the call.
Emitter = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value]


class Pointer(Protocol[_Element]):
    """A C pointer, as compiled code sees it. Nothing checks an index against any bounds."""

    def __getitem__(self, index: int) -> _Element: ...

    def __setitem__(self, index: int, value: _Element) -> None: ...


def _cast_to_pointer(element: types.Type) -> Callable[[int], Pointer[_Element]]:
    """An intrinsic that makes a pointer to `element` from an address."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        (address,) = arguments
        return builder.inttoptr(address, context.get_value_type(signature.return_type))

    def cast(typing_context: Context, address: types.Type) -> tuple[Signature, Emitter]:
        return types.CPointer(element)(types.int64), emit

    compiled: Callable[[int], Pointer[_Element]] = intrinsic(cast)
    return compiled


floats: Callable[[int], Pointer[float]] = _cast_to_pointer(types.float32)
shorts: Callable[[int], Pointer[int]] = _cast_to_pointer(types.uint16)
signed_shorts: Callable[[int], Pointer[int]] = _cast_to_pointer(types.int16)
ints: Callable[[int], Pointer[int]] = _cast_to_pointer(types.int32)
longs: Callable[[int], Pointer[int]] = _cast_to_pointer(types.int64)


@intrinsic
def float_from_bits(typing_context: Context, bits: types.Type) -> tuple[Signature, Emitter]:
    """The float32 that has the given 32 bits."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        (word,) = arguments
        return builder.bitcast(word, ir.FloatType())

    return types.float32(types.int32), emit
