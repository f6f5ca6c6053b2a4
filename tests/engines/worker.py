"""The worker class that vLLM would use here, for tests to extend."""

from tests.support.drafting import ON_GPU

if ON_GPU:
    from vllm.v1.worker.gpu_worker import Worker
else:
    from foredraft.engine.cpu.worker import CpuWorker as Worker

__all__ = ["Worker"]
