"""The worker that holds a model on the CPU platform, one in each rank."""

from functools import partial

from vllm.v1.worker.cpu_worker import CPUWorker

from foredraft.cluster.engine_settings import EngineSettings, has_settings
from foredraft.engine.cpu import loader  # noqa: F401  # registers itself
from foredraft.engine.cpu.layers import accelerate, override
from foredraft.engine.cpu.operators import define_operators
from foredraft.engine.cpu.replay import ReplayedForward
from foredraft.engine.names import CPU_LOADER
from foredraft.kernels.cpu.linear import Precision

define_operators()


class CpuWorker(CPUWorker):
    """vLLM's CPU worker, which here runs the target and any colocated drafter on Foredraft's kernels."""

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        if self.load_config.load_format == "auto":
            self.load_config.load_format = CPU_LOADER
        super().load_model(load_dummy_weights=load_dummy_weights)
        self._settings = EngineSettings.of(self.vllm_config) if has_settings(self.vllm_config) else None
        is_exact = self._settings is not None and self._settings.float32_products
        self._precision = Precision.FLOAT32 if is_exact else Precision.BFLOAT16

        target = self.model_runner.get_model()
        accelerate(target.modules(), self._precision)
        override(target, "forward", ReplayedForward(target.forward))
        self.repack_drafter()

    def repack_drafter(self) -> None:
        """Point the drafter at our kernels with the weights that it has now, and forget its captures."""
        drafter = self.model_runner.get_draft_model()
        if drafter is None:
            return
        # A head may share the target's embedding and output head, which must stay as they are.
        shared = set(self.model_runner.get_model().modules())
        own_layers = [layer for layer in drafter.modules() if layer not in shared]
        is_int8 = self._settings is not None and self._settings.int8_drafter
        learns = self._settings is not None and self._settings.learns
        accelerate(own_layers, Precision.INT8 if is_int8 else self._precision, keep_weights=learns)
        override(drafter, "forward", ReplayedForward(partial(type(drafter).forward, drafter)))
