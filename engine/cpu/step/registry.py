"""The table of replacements, by the qualified name of what each stands in for.

Relies on vLLM's `register_kernels` rebinding any module attribute, plain functions included.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from vllm.utils.import_utils import resolve_obj_by_qualname

RUNNER = "vllm.v1.worker.gpu"
REPLACEMENTS: dict[str, Any] = {}

Function = Callable[..., Any]


def _with_fallback(function: Function, original: Function) -> Function:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return original(*args, **kwargs) if result is NotImplemented else result

    return call


class _Kernel:
    """Takes `kernel[grid](...)` launches, and hands the function the grid and tensors as NumPy views."""

    def __init__(self, function: Function, original: Any) -> None:
        self._function, self._original = function, original

    def __getitem__(self, grid: Any) -> Function:
        return partial(self._launch, grid)

    def _launch(self, grid: Any, *args: Any, **constants: Any) -> None:
        if self._function(grid, *arrays(*args), **constants) is NotImplemented:
            self._original[grid](*args, **constants)


def replaces(name: str) -> Callable[[Function], Function]:
    """Stand in for a function that launches kernels. Returning NotImplemented runs the original."""

    def register(function: Function) -> Function:
        REPLACEMENTS[name] = _with_fallback(function, resolve_obj_by_qualname(name))
        return function

    return register


def replaces_kernel(name: str) -> Callable[[Function], Function]:
    """Stand in for a kernel that a method launches. Returning NotImplemented runs the original."""

    def register(function: Function) -> Function:
        REPLACEMENTS[name] = _Kernel(function, resolve_obj_by_qualname(name))
        return function

    return register


def arrays(*values: Any) -> list[Any]:
    """Tensors as NumPy views of the same memory, which are ten times cheaper to index."""
    return [value.numpy() if isinstance(value, torch.Tensor) else value for value in values]
