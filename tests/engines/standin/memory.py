"""A device of a fixed size, on which only the KV cache takes room."""

import math
import os
from functools import partial

import torch
from vllm.platforms import current_platform
from vllm.utils import extensible_tensor
from vllm.v1.worker import extensible_kv_cache, gpu_worker

from tests.engines.standin import MEMORY_VARIABLE

GRANULE = 4096
_MARGIN = 1 << 20  # vLLM's is for a device of many gigabytes
_UNMAPPED = 0xFF  # as a float this is NaN, so a read of memory that is not committed spoils the output


class HostBuffer:
    """In place of the driver's reserved address range."""

    granularity = GRANULE
    latest = None

    def __init__(self, size, *_):
        self.memory = torch.full((size,), _UNMAPPED, dtype=torch.uint8)
        self.base_ptr = 0
        self._granules = set()
        HostBuffer.latest = self

    @property
    def committed_bytes(self):
        return len(self._granules) * GRANULE

    def ensure_committed_range(self, start, end):
        self._granules.update(range(start // GRANULE, math.ceil(end / GRANULE)))

    def release_physical(self):
        self._granules.clear()
        self.memory.fill_(_UNMAPPED)

    free = release_physical


class HostTensor(extensible_tensor.ExtensibleTensor):
    """vLLM's extensible tensor, on a `HostBuffer`."""

    def __init__(self, size, device, **options):
        super().__init__(size, "cuda:0", **options)

    @property
    def device(self):
        return torch.device("cpu")

    def segments_backed_by_one_chunk(self, sizes):
        return [True] * len(sizes)


def memory_info(device=None):
    total = int(os.environ.get(MEMORY_VARIABLE, "16")) << 20
    used = HostBuffer.latest.committed_bytes if HostBuffer.latest else 0
    return total - used, total


def install():
    extensible_tensor._VirtualBuffer = HostBuffer
    extensible_tensor.uint8_tensor_from_ptr = lambda at, size, _: HostBuffer.latest.memory[at : at + size]
    extensible_kv_cache.ExtensibleTensor = HostTensor
    extensible_kv_cache.KV_CACHE_MARGIN_FLOOR_BYTES = _MARGIN
    measure = extensible_kv_cache.measure_kv_cache_bytes
    extensible_kv_cache.measure_kv_cache_bytes = partial(measure, margin_floor_bytes=_MARGIN)
    extensible_kv_cache.KV_CACHE_NON_TORCH_RESERVE_BYTES = 1 << 19
    gpu_worker.granule_size = lambda device: GRANULE
    gpu_worker.vmm_unavailable_reason = lambda handle_types: None
    torch.accelerator.get_memory_info = memory_info
    torch.accelerator.memory_stats = lambda device=None: {}
    torch.accelerator.memory_reserved = lambda device=None: 0
    torch.accelerator.reset_peak_memory_stats = lambda device=None: None
    torch.accelerator.current_device_index = lambda: 0
    torch.cuda.set_per_process_memory_fraction = lambda fraction, device=None: None
    type(current_platform).free_device_memory = staticmethod(lambda device=None: memory_info()[0])
