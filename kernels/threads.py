"""Run a compiled worker on every thread of PyTorch's OpenMP pool.

A second pool, such as Numba's, would spin against PyTorch's for the same cores. Sharing one also makes
`torch.set_num_threads` the only setting. Workers claim tasks from a counter, so a core that another
process borrows slows only the task that it holds.
"""

import ctypes
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import cfunc, types
from numba.extending import intrinsic

_parallel = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).GOMP_parallel
_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_parallel.restype = None


def worker(function: Callable[[Any], None]) -> Any:
    """Compile `function(job)`, where `job[0]` is the task counter and the launch's arguments follow."""
    return cfunc(types.void(types.CPointer(types.int64)), cache=True, error_model="numpy")(function)


def launch(compiled: Any, *arguments: int, threaded: bool = True) -> None:
    """Call a `worker` on each thread, without the GIL, and return when all are done."""
    job = array("q", (0, *arguments))
    _parallel(compiled.address, job.buffer_info()[0], 0 if threaded else 1, 0)


@intrinsic
def claim(typing_context: Any, job: Any) -> Any:
    """The number of the next task that no thread has taken."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], ir.IntType(64)(1), "monotonic")

    return types.int64(job), emit
