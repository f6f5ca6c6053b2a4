"""vLLM's CUDA platform, for an H100 that is described and not present. It can run nothing."""

import sys
from types import ModuleType

from vllm.platforms.interface import DeviceCapability

from foredraft.engine.preview.described import DescribedGpu

# vLLM's platform insists on importing these kernels, which need NVIDIA's driver. Empty modules stand in.
_KERNEL_MODULES = (
    "vllm._C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)
for _name in _KERNEL_MODULES:
    sys.modules[_name] = ModuleType(_name)

from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402


class DescribedCuda(DescribedGpu, NonNvmlCudaPlatform):
    """The platform on which `hardware: cuda` is checked."""

    gpu_name = "NVIDIA H100 80GB HBM3"
    gpu_bytes = 80 << 30
    compute_units = 132

    # vLLM wraps these two in `functools.cache`, whose type no plain method matches.

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:  # type: ignore[override]
        return DeviceCapability(major=9, minor=0)

    @classmethod
    def is_integrated_gpu(cls, device_id: int | None = 0) -> bool:  # type: ignore[override]
        return False
