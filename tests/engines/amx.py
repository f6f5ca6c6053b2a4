"""A stand-in for an Intel CPU with AMX, on which vLLM chooses other kernels."""

import torch

from tests.engines.worker import Worker


class AmxWorker(Worker):
    """A worker whose PyTorch says that the CPU has AMX."""

    def load_model(self, *args, **kwargs):
        torch.cpu._is_amx_tile_supported = lambda: True
        super().load_model(*args, **kwargs)
