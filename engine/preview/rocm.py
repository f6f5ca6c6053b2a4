"""vLLM's ROCm platform, for an Instinct GPU that is described and not present. It can run nothing.

It relies on `vllm.platforms.rocm` learning its GPU's architecture once, as it is imported, from `amdsmi` or
else from PyTorch.
"""

import os
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch

from foredraft.cluster.placement.hardware import NAMED
from foredraft.engine.plugins import PLATFORM_VARIABLE
from foredraft.engine.preview.described import DescribedGpu


@dataclass(frozen=True)
class _Chip:
    architecture: str
    compute_units: int


_CHIPS = {
    "mi300x": _Chip(architecture="gfx942", compute_units=304),
    "mi355x": _Chip(architecture="gfx950", compute_units=256),
}

_hardware = NAMED[os.environ[PLATFORM_VARIABLE]]
_chip = _CHIPS[_hardware.name]

# None makes `import amdsmi` fail. It would describe this machine's GPU, which may be of the other kind.
sys.modules["amdsmi"] = None  # type: ignore[assignment]
_properties = SimpleNamespace(gcnArchName=_chip.architecture)
with patch.object(torch.cuda, "get_device_properties", lambda device: _properties):
    from vllm.platforms.rocm import RocmPlatform


class DescribedInstinct(DescribedGpu, RocmPlatform):
    """The platform on which `hardware: mi300x` or `mi355x` is checked, whichever the environment names."""

    gpu_name = f"AMD_Instinct_{_hardware.name.upper()}"
    gpu_bytes = _hardware.gpu_bytes or 0
    compute_units = _chip.compute_units
