"""The worker that holds a model on the CPU platform, one in each rank."""

from vllm.v1.worker.cpu_worker import CPUWorker

from foredraft.engine.cpu import loader  # noqa: F401  # registers itself
from foredraft.engine.cpu.layers import accelerate, override
from foredraft.engine.cpu.operators import define_operators
from foredraft.engine.cpu.replay import ReplayedForward
from foredraft.engine.names import CPU_LOADER

define_operators()


class CpuWorker(CPUWorker):
    """vLLM's CPU worker, which here runs the target and any colocated drafter on Foredraft's kernels."""

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        if self.load_config.load_format == "auto":
            self.load_config.load_format = CPU_LOADER
        super().load_model(load_dummy_weights=load_dummy_weights)
        for model in (self.model_runner.get_model(), self.model_runner.get_draft_model()):
            if model is not None:
                accelerate(model)
                override(model, "forward", ReplayedForward(model.forward))
