"""vLLM's CUDA platform, for an H100 that is described and not present. It can run nothing."""

import sys
from types import ModuleType

from vllm.platforms.interface import DeviceCapability

from foredraft.engine.preview.described import DescribedGpu

# vLLM insists on importing these kernels, which need NVIDIA's driver.
for _name in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
    sys.modules[f"vllm.{_name}"] = ModuleType(f"vllm.{_name}")

from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402


class DescribedCuda(DescribedGpu, NonNvmlCudaPlatform):
    gpu_name = "NVIDIA H100 80GB HBM3"
    gpu_bytes = 80 << 30
    compute_units = 132

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(9, 0)

    @classmethod
    def is_integrated_gpu(cls, device_id: int = 0) -> bool:
        return False
