"""Run a compiled worker on every thread of PyTorch's OpenMP pool.

Every thread of a launch is given the same job: an array of 64-bit integers that holds a task counter and then
the launch's arguments. Threads claim tasks from the counter until none is left, so a core that another
process borrows slows only the task that it holds.

A second pool, such as Numba's, would spin against PyTorch's for the same cores. Sharing one also makes
`torch.set_num_threads` the only setting.
"""

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path

import torch
from llvmlite import ir
from numba import cfunc, types
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from foredraft.kernels.cpu.pointers import Emitter, Pointer, longs

Job = Pointer[int]

# OpenMP's `GOMP_parallel(function, argument, threads, flags)`, from the runtime that PyTorch has loaded.
_parallel = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).GOMP_parallel
_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_parallel.restype = None
_PARALLEL_ADDRESS = ctypes.cast(_parallel, ctypes.c_void_p).value
_ALL_THREADS = 0
_NO_FLAGS = 0

_WORDS_PER_CALL = 3  # on a tape


def worker(function: Callable[[Job], None]) -> CFunc:
    """Compile `function(job)` for `launch`. The launch's first argument is `job[1]`."""
    signature = types.void(types.CPointer(types.int64))
    return cfunc(signature, cache=True, error_model="numpy")(function)


def launch(compiled: CFunc, *arguments: int, threaded: bool = True) -> None:
    """Call a `worker` on each thread, without the GIL, and return when all are done."""
    job = array("q", (0, *arguments))
    job_address, _ = job.buffer_info()
    threads = _ALL_THREADS if threaded else 1
    _parallel(compiled.address, job_address, threads, _NO_FLAGS)
    tape = recording.get()
    if tape is not None:
        tape.add((compiled.address, job_address, threads), job)


def float_bits(value: float) -> int:
    """A float32 as an argument of `launch`. The worker reads it with `pointers.float_from_bits`."""
    return int.from_bytes(struct.pack("<f", value), "little", signed=True)


@intrinsic
def claim(typing_context: Context, job: types.Type) -> tuple[Signature, Emitter]:
    """Take the next task that no thread has taken, and return its number. For use in a worker."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        (counter,) = arguments
        return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")

    return types.int64(job), emit


class Tape:
    """A list of launches. Calling it repeats them all in one native call.

    Whoever records a tape must keep alive the memory that its launches refer to.
    """

    def __init__(self) -> None:
        self._calls = array("q")
        self._jobs: list[array[int]] = []

    def add(self, call: tuple[int, int, int], job: "array[int]") -> None:
        """Append a launch. `call` is the worker's address, the job's address and the number of threads."""
        self._calls.extend(call)
        self._jobs.append(job)

    def __call__(self) -> None:
        address, length = self._calls.buffer_info()
        _replay.ctypes(_PARALLEL_ADDRESS, address, length)


# While this holds a tape, every launch is also added to it.
recording: ContextVar[Tape | None] = ContextVar("recording", default=None)


@intrinsic
def _relaunch(
    typing_context: Context, parallel: types.Type, function: types.Type, job: types.Type, threads: types.Type
) -> tuple[Signature, Emitter]:
    """Reset a job's task counter and launch it again, through the `GOMP_parallel` at address `parallel`."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        parallel, function, job, threads = arguments
        i64 = ir.IntType(64)
        i32 = ir.IntType(32)
        counter = builder.inttoptr(job, i64.as_pointer())
        builder.store(i64(0), counter)
        parallel_type = ir.FunctionType(ir.VoidType(), [i64, i64, i32, i32])
        callee = builder.inttoptr(parallel, parallel_type.as_pointer())
        builder.call(callee, [function, job, builder.trunc(threads, i32), i32(_NO_FLAGS)])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64, types.int64), emit


@cfunc("void(int64, int64, int64)", cache=True)
def _replay(parallel: int, address: int, length: int) -> None:
    calls = longs(address)
    for start in range(0, length, _WORDS_PER_CALL):
        function = calls[start]
        job = calls[start + 1]
        threads = calls[start + 2]
        _relaunch(parallel, function, job, threads)
