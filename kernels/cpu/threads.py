"""Run a compiled worker on every thread of PyTorch's OpenMP pool.

A second pool, such as Numba's, would spin against PyTorch's for the same cores. Sharing one also makes
`torch.set_num_threads` the only setting. Workers claim tasks from a counter, so a core that another
process borrows slows only the task that it holds.
"""

import ctypes
import struct
from array import array
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import cfunc, types
from numba.extending import intrinsic

from foredraft.kernels.cpu.simd import longs

_parallel = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).GOMP_parallel
_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_parallel.restype = None
_PARALLEL_ADDRESS = ctypes.cast(_parallel, ctypes.c_void_p).value


def worker(function: Callable[[Any], None]) -> Any:
    """Compile `function(job)`, where `job[0]` is the task counter and the launch's arguments follow."""
    return cfunc(types.void(types.CPointer(types.int64)), cache=True, error_model="numpy")(function)


def launch(compiled: Any, *arguments: int, threaded: bool = True) -> None:
    """Call a `worker` on each thread, without the GIL, and return when all are done."""
    job = array("q", (0, *arguments))
    call = (compiled.address, job.buffer_info()[0], 0 if threaded else 1)
    _parallel(*call, 0)
    if (tape := recording.get()) is not None:
        tape.add(call, job)


def float_bits(value: float) -> int:
    """A float32 as an argument of `launch`. The worker reads it with `simd.float_from_bits`."""
    return int.from_bytes(struct.pack("<f", value), "little", signed=True)


class Tape:
    """Launches to repeat in one native call. Whoever records one keeps the memory that they name alive."""

    def __init__(self) -> None:
        self._calls = array("q")
        self._jobs: list[array[int]] = []

    def add(self, call: tuple[int, int, int], job: "array[int]") -> None:
        self._calls.extend(call)
        self._jobs.append(job)

    def __call__(self) -> None:
        _replay.ctypes(_PARALLEL_ADDRESS, *self._calls.buffer_info())


recording: ContextVar[Tape | None] = ContextVar("recording", default=None)


@intrinsic
def claim(typing_context: Any, job: Any) -> Any:
    """The number of the next task that no thread has taken."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], ir.IntType(64)(1), "monotonic")

    return types.int64(job), emit


@intrinsic
def _relaunch(typing_context: Any, parallel: Any, function: Any, job: Any, threads: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        long, word = ir.IntType(64), ir.IntType(32)
        parallel, function, job, threads = arguments
        builder.store(long(0), builder.inttoptr(job, long.as_pointer()))
        callee = builder.inttoptr(
            parallel, ir.FunctionType(ir.VoidType(), [long, long, word, word]).as_pointer()
        )
        builder.call(callee, [function, job, builder.trunc(threads, word), word(0)])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), emit


@cfunc("void(i8, i8, i8)", cache=True)
def _replay(parallel: int, address: int, length: int) -> None:
    calls = longs(address)
    for i in range(0, length, 3):
        _relaunch(parallel, calls[i], calls[i + 1], calls[i + 2])
