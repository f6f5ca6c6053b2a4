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
_ALL_THREADS = 0
_NO_FLAGS = 0

# A launch on a tape is the worker's address, the job's address, and how many threads are at work on it.
_WORDS_PER_CALL = 3
_WORD_BYTES = 8
_SPINS_BEFORE_YIELDING = 20_000  # about ten microseconds

_yield_core = types.ExternalFunction("sched_yield", types.int32())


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
    """A list of launches. Calling it repeats them all in one native call, which wakes the threads only once.

    Whoever records a tape must keep alive the memory that its launches refer to.
    """

    def __init__(self) -> None:
        self._calls = array("q")
        self._jobs: list[array[int]] = []
        self._threads = 1

    def add(self, call: tuple[int, int, int], job: "array[int]") -> None:
        """Append a launch. `call` is the worker's address, the job's address and the number of threads."""
        function, job_address, threads = call
        self._calls.extend((function, job_address, 0))
        self._jobs.append(job)
        if threads != 1:
            self._threads = threads

    def __call__(self) -> None:
        address, length = self._calls.buffer_info()
        _rewind.ctypes(address, length)
        job = array("q", (0, address, length))
        job_address, _ = job.buffer_info()
        _parallel(_play.address, job_address, self._threads, _NO_FLAGS)


# While this holds a tape, every launch is also added to it.
recording: ContextVar[Tape | None] = ContextVar("recording", default=None)


@intrinsic
def _call(typing_context: Context, function: types.Type, job: types.Type) -> tuple[Signature, Emitter]:
    """Call the worker at the address `function`."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        function, job = arguments
        worker_type = ir.FunctionType(ir.VoidType(), [ir.IntType(64)])
        builder.call(builder.inttoptr(function, worker_type.as_pointer()), [job])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


@intrinsic
def _add_atomically(
    typing_context: Context, address: types.Type, amount: types.Type
) -> tuple[Signature, Emitter]:
    """Add to the int64 at `address`, once all that this thread has written before can be seen."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        address, amount = arguments
        builder.atomic_rmw("add", builder.inttoptr(address, ir.IntType(64).as_pointer()), amount, "seq_cst")
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


@intrinsic
def _read_atomically(typing_context: Context, address: types.Type) -> tuple[Signature, Emitter]:
    """Read the int64 at `address`, and then see all that was written before it last changed."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        (address,) = arguments
        return builder.load_atomic(
            builder.inttoptr(address, ir.IntType(64).as_pointer()), "seq_cst", _WORD_BYTES
        )

    return types.int64(types.int64), emit


@cfunc("void(int64, int64)", cache=True)
def _rewind(address: int, length: int) -> None:
    """Reset the task counter of every job on a tape."""
    calls = longs(address)
    for start in range(0, length, _WORDS_PER_CALL):
        longs(calls[start + 1])[0] = 0


@worker
def _play(job: Job) -> None:
    """Take part in each launch of a tape in turn.

    A worker returns when no task is left, so a launch is over once no thread is still in it. A thread that
    has lost its core therefore holds up the others only if it has a task.
    """
    address = job[1]
    calls = longs(address)
    for start in range(0, job[2], _WORDS_PER_CALL):
        at_work = address + _WORD_BYTES * (start + 2)
        _add_atomically(at_work, 1)
        _call(calls[start], calls[start + 1])
        _add_atomically(at_work, -1)
        spins = 0
        while _read_atomically(at_work):
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                _yield_core()
