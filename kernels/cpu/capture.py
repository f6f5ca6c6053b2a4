"""Record a function's CPU kernel launches and replay them without Python, as a GPU graph does.

Streaming a layer's weights empties the caches, so the interpreter runs cold between kernels and costs a
small model more than its arithmetic. A replay reads and writes the same addresses as the recorded call: to
compute on new inputs, write them into the old ones.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from foredraft.kernels.cpu.threads import Tape, recording

# PyTorch operators, by name. A replay skips the first kind, and runs the second again through PyTorch.
_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
_REPEATABLE = {"add", "add_", "clone", "contiguous", "embedding", "mul", "to", "_to_copy"}

_Result = TypeVar("_Result")


class Capture(TorchDispatchMode, Generic[_Result]):
    """A recording of one call of `function`. Making it runs the function and leaves its value in `result`.

    The capture is `replayable` if, besides our kernels, the function used only views, allocations and a few
    plain operators. Anything else may hide a decision that depends on the data.
    """

    def __init__(self, function: Callable[[], _Result]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.replayable = True
        self._steps: list[Callable[[], None]] = []  # tapes, with PyTorch's operators between them
        self._buffers: list[NDArray[np.uint8]] = []
        self._free_by_size: dict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        self._start_tape()
        try:
            with self:
                self.result = function()
        finally:
            recording.set(None)

    def replay(self) -> _Result:
        """Compute `result` again, in place, from what the inputs hold now."""
        for step in self._steps:
            step()
        return self.result

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        """Run one of PyTorch's operators for the function, and note what a replay must do about it."""
        operation = partial(func, *args, **(kwargs or {}))
        result = operation()
        name = func.overloadpacket.__name__
        if name in _ALLOCATIONS:
            return self._allocate(result) if result.numel() > 0 else result
        if args and not func._schema.is_mutable and _is_view(result, args[0]):
            return result
        if name in _REPEATABLE:
            self._steps.append(partial(_repeat, operation, result))
            self._start_tape()
        else:
            self.replayable = False
        return result

    def _start_tape(self) -> None:
        tape = Tape()
        recording.set(tape)
        self._steps.append(tape)

    def _allocate(self, like: Tensor) -> Tensor:
        """Memory that lasts as long as the capture, and is used again once the function has dropped it."""
        free = self._free_by_size[like.nbytes]
        if free:
            buffer = free.pop()
        else:
            buffer = np.empty(like.nbytes, np.uint8)
            self._buffers.append(buffer)
        lease = buffer[:]  # a view that dies with the last tensor that uses it
        finalizer = weakref.finalize(lease, free.append, buffer)
        finalizer.atexit = False
        return torch.from_numpy(lease).view(like.dtype).as_strided(like.shape, like.stride())


def _is_view(result: object, source: object) -> bool:
    """Whether an operator's result, or the first of its results, shares the memory of `source`."""
    if isinstance(result, list | tuple) and result:
        result = result[0]
    if not isinstance(result, Tensor) or not isinstance(source, Tensor):
        return False
    return result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


def _repeat(operation: Callable[[], Tensor], result: Tensor) -> None:
    result.copy_(operation())
