"""Record a function's CPU kernel launches and replay them without Python, as a GPU graph does.

Streaming a layer's weights empties the caches, so the interpreter runs cold between kernels and costs a
small model more than its arithmetic. A replay reads and writes the same addresses as the recorded call.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foredraft.kernels.cpu.threads import Tape, recording

_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
_REPEATABLE = {"add", "add_", "clone", "contiguous", "embedding", "mul", "to", "_to_copy"}


def _is_view(result: Any, source: Any) -> bool:
    first = result[0] if isinstance(result, list | tuple) and result else result
    tensors = isinstance(first, torch.Tensor) and isinstance(source, torch.Tensor)
    return tensors and first.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


def _repeat(operation: Callable[[], torch.Tensor], result: torch.Tensor) -> None:
    result.copy_(operation())


class Capture(TorchDispatchMode):
    """Runs `function` once, leaving its value in `result`.

    The capture is `replayable` if, besides our kernels, the function used only views, allocations and a few
    plain operations. Anything else may hide a decision that depends on the data.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.replayable = True
        self._steps: list[Callable[[], Any]] = []
        self._buffers: list[Any] = []
        self._free: dict[int, list[Any]] = defaultdict(list)
        self._start_tape()
        try:
            with self:
                self.result = function()
        finally:
            recording.set(None)

    def replay(self) -> Any:
        for step in self._steps:
            step()
        return self.result

    def _start_tape(self) -> None:
        recording.set(tape := Tape())
        self._steps.append(tape)

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        """Memory that lasts as long as the capture, and is used again once the function has dropped it."""
        free = self._free[like.nbytes]
        if not free:
            self._buffers.append(np.empty(like.nbytes, np.uint8))
            free.append(self._buffers[-1])
        buffer = free.pop()
        lease = buffer[:]
        weakref.finalize(lease, free.append, buffer).atexit = False
        return torch.from_numpy(lease).view(like.dtype).as_strided(like.shape, like.stride())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = partial(func, *args, **kwargs or {})
        result, name = operation(), func.overloadpacket.__name__
        if name in _ALLOCATIONS:
            return self._allocate(result) if result.numel() else result
        if args and not func._schema.is_mutable and _is_view(result, args[0]):
            return result
        if name in _REPEATABLE:
            self._steps.append(partial(_repeat, operation, result))
            self._start_tape()
        else:
            self.replayable = False
        return result
