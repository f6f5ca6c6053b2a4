"""What vLLM asks of a GPU while it builds a configuration."""

from typing import Any, ClassVar

import torch
from torch._ops import _OpNamespace

_library: Any = torch.library.Library("_C", "FRAGMENT")


class _EveryKernel(_OpNamespace):
    """vLLM's native operators. Modules and layers look them up, and on this machine they may be absent."""

    def __getattr__(self, name: str) -> Any:
        if "support" in name:  # a question about the GPU
            return lambda *_: True
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
        for overload in ("", ".out"):  # through `m`, since `define` itself would look the name up again
            _library.m.define(f"{name}{overload}(Tensor x) -> Tensor", "", ())
        return super().__getattr__(name)


class DescribedGpu:
    """Answers from class attributes, in place of a platform's driver."""

    gpu_name: ClassVar[str]
    gpu_bytes: ClassVar[int]
    compute_units: ClassVar[int]

    @classmethod
    def import_kernels(cls) -> None:
        torch.ops._C = _EveryKernel("_C")  # type: ignore[attr-defined]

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
        """As many as any replica asks for: whether a node has them is for `foredraft plan` to say."""
        return 1024
