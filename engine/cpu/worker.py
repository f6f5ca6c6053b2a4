"""vLLM's CPU worker, loading models onto Foredraft's kernels."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from foredraft.engine.cpu import loader  # noqa: F401  # registers itself
from foredraft.engine.cpu.layers import accelerate
from foredraft.engine.cpu.operators import define_operators
from foredraft.engine.cpu.replay import ReplayedForward
from foredraft.engine.names import CPU_LOADER

define_operators()


class CpuWorker(CPUWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if self.load_config.load_format == "auto":
            self.load_config.load_format = CPU_LOADER
        super().load_model(*args, **kwargs)
        for model in (self.model_runner.get_model(), self.model_runner.get_draft_model()):
            if model is not None:
                accelerate(model)
                model.forward = ReplayedForward(model.forward)
