"""The table of replacements, by the qualified name of what each one replaces in vLLM.

A replacement that meets a case which it does not cover returns `Fallback.TO_VLLM`, and the original runs.

Relies on vLLM's `register_kernels` rebinding any module attribute, plain functions included.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial, wraps
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from vllm.utils.import_utils import resolve_obj_by_qualname

RUNNER = "vllm.v1.worker.gpu"

# By name: a function, or an object that is launched as a Triton kernel is. vLLM types both as functions.
REPLACEMENTS: dict[str, Any] = {}

# Replacements work on NumPy views of the tensors' memory, which are ten times cheaper to index.
Ints = NDArray[np.integer]
Floats = NDArray[np.float32]
Bools = NDArray[np.bool_]

Grid = tuple[int, ...]  # how many programs a launch asks for, along each axis

_Function = TypeVar("_Function", bound=Callable[..., object])


class Fallback(Enum):
    """What a replacement returns, before it has changed anything, to leave a call to the original."""

    TO_VLLM = auto()


def replaces(name: str) -> Callable[[_Function], _Function]:
    """Register the replacement of a function that launches kernels. It is called with the same tensors."""

    def register(function: _Function) -> _Function:
        REPLACEMENTS[name] = _with_fallback(function, original=resolve_obj_by_qualname(name))
        return function

    return register


def replaces_kernel(name: str) -> Callable[[_Function], _Function]:
    """Register the replacement of a kernel. It is called once a launch, to do the work of every program.

    It is given the grid and then the launch's arguments, with each tensor as a NumPy view.
    """

    def register(function: _Function) -> _Function:
        REPLACEMENTS[name] = _ReplacedKernel(function, original=resolve_obj_by_qualname(name))
        return function

    return register


def _with_fallback(function: Callable[..., object], original: Callable[..., object]) -> Callable[..., object]:
    @wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        if result is Fallback.TO_VLLM:
            return original(*args, **kwargs)
        return result

    return call


class _TritonKernel(Protocol):
    def __getitem__(self, grid: Grid) -> Callable[..., object]: ...


class _ReplacedKernel:
    """Takes `kernel[grid](...)` launches in the place of a Triton kernel."""

    def __init__(self, function: Callable[..., object], original: _TritonKernel) -> None:
        self._function = function
        self._original = original

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: Grid, *args: object, **constants: object) -> None:
        views = [value.numpy() if isinstance(value, Tensor) else value for value in args]
        result = self._function(grid, *views, **constants)
        if result is Fallback.TO_VLLM:
            self._original[grid](*args, **constants)
