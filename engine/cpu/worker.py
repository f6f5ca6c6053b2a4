"""vLLM's CPU worker, loading models onto Foredraft's kernels."""

from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from foredraft.engine.cpu.layers import accelerate
from foredraft.engine.cpu.loader import LOAD_FORMAT
from foredraft.engine.cpu.replay import ReplayedForward

# The parent binds its memory to a NUMA node through the native extension. Linux's default, the node of
# the thread that first touches a page, serves as well.
_operators = torch.library.Library("_C", "FRAGMENT")
if not hasattr(torch.ops._C, "init_cpu_memory_env"):
    _operators.define("init_cpu_memory_env(int[] nodes) -> ()")
    _operators.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


class CpuWorker(CPUWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if self.load_config.load_format == "auto":
            self.load_config.load_format = LOAD_FORMAT
        super().load_model(*args, **kwargs)
        for model in (self.model_runner.get_model(), self.model_runner.get_draft_model()):
            if model is not None:
                accelerate(model)
                model.forward = ReplayedForward(model.forward)
