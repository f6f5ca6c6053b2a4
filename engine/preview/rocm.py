"""vLLM's ROCm platform, for an Instinct GPU that is described and not present. It can run nothing.

Relies on `vllm.platforms.rocm` learning its GPU's architecture once, as it is imported, from `amdsmi` or else
from PyTorch.
"""

import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch

from foredraft.cluster.placement.hardware import NAMED
from foredraft.engine.plugins import PLATFORM_VARIABLE
from foredraft.engine.preview.described import DescribedGpu

_ARCHITECTURES = {"mi300x": ("gfx942", 304), "mi355x": ("gfx950", 256)}  # and compute units

_hardware = NAMED[os.environ[PLATFORM_VARIABLE]]
_architecture, _compute_units = _ARCHITECTURES[_hardware.name]

sys.modules["amdsmi"] = None  # type: ignore[assignment]  # a GPU in this machine may be of the other kind
with patch.object(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=_architecture)):
    from vllm.platforms.rocm import RocmPlatform


class DescribedInstinct(DescribedGpu, RocmPlatform):
    gpu_name = f"AMD_Instinct_{_hardware.name.upper()}"
    gpu_bytes = _hardware.gpu_bytes or 0
    compute_units = _compute_units
