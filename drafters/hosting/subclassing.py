"""Subclass whichever class vLLM chose.

vLLM picks its model runner by platform and worker, and its speculator by what the checkpoint declares. So
our subclasses name only the common base, and are joined with the chosen class once that is known.
"""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker


def extended(chosen: type, subclasses: Sequence[type]) -> type:
    """A class with the methods of `subclasses`, whose `super()` calls reach `chosen`."""
    return type(chosen.__name__, (*subclasses, chosen), {})


def rebuild_runner(worker: "Worker", subclass: type["GPUModelRunner"]) -> None:
    """Give a vLLM worker a model runner of `subclass`. Call it before the worker loads a model."""
    runner_class = extended(type(worker.model_runner), [subclass])
    del worker.model_runner  # frees its buffers first
    # The first runner's buffers came from this pool too, which is where vLLM's sleep mode finds them.
    with worker._maybe_get_memory_pool_context(tag="runtime"):
        worker.model_runner = runner_class(worker.vllm_config, worker.device)


def rebuild_speculator(
    runner: "GPUModelRunner", subclasses: Sequence[type], vllm_config: "VllmConfig | None" = None
) -> None:
    """Give a model runner a speculator of all these `subclasses`. Call it before the drafter loads.

    The speculator gets `vllm_config` if that is given, and else the runner's.
    """
    if not subclasses:
        return
    chosen = type(runner.speculator)
    reads_requests = "req_states" in inspect.signature(chosen).parameters
    options = {"req_states": runner.req_states} if reads_requests else {}
    del runner.speculator  # frees its buffers first
    runner.speculator = extended(chosen, subclasses)(
        vllm_config or runner.vllm_config, runner.device, **options
    )
