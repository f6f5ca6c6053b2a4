"""Answers to what vLLM asks of a GPU while it builds a configuration, for a GPU that is not there.

It relies on PyTorch's private `_OpNamespace` being the class of `torch.ops._C`, and looking up each operator
in its `__getattr__`.
"""

from typing import ClassVar

import torch
from torch._ops import _OpNamespace

_NAMESPACE = "_C"  # of vLLM's native operators
_library = torch.library.Library(_NAMESPACE, "FRAGMENT")


class DescribedGpu:
    """A base for a vLLM platform, which answers from class attributes in place of the GPU's driver."""

    gpu_name: ClassVar[str]
    gpu_bytes: ClassVar[int]
    compute_units: ClassVar[int]

    @classmethod
    def import_kernels(cls) -> None:
        setattr(torch.ops, _NAMESPACE, _StandInOperators(_NAMESPACE))

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.gpu_name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return cls.gpu_bytes

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return cls.compute_units

    def is_cumem_allocator_available(self) -> bool:
        return True

    @classmethod
    def device_count(cls) -> int:
        """Return more than any replica asks for. Whether a node has enough is for `foredraft plan` to say."""
        return 1024


class _StandInOperators(_OpNamespace):
    """vLLM's native operators, in which any that this machine lacks is declared when it is first looked up.

    vLLM's modules and layers look operators up as they are imported and built, long before they call one.
    """

    def __getattr__(self, name: str) -> object:  # type: ignore[override]
        if "support" in name:  # a question about the GPU, such as `cutlass_scaled_mm_supports_fp8`
            return lambda *_: True
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
        _declare_operator(name)
        return super().__getattr__(name)


def _declare_operator(name: str) -> None:
    """Declare an operator and its `out` variant, with no kernel behind them."""
    # `_library.define` would look the name up again, so this goes to the dispatcher's own library.
    dispatcher_library = _library.m
    assert dispatcher_library is not None
    for overload in ("", ".out"):
        dispatcher_library.define(f"{name}{overload}(Tensor x) -> Tensor", "", ())
