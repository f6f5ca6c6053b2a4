"""Subclass whichever class vLLM chose.

vLLM picks its model runner by platform and worker, and its speculator by what the checkpoint declares. So
our subclasses name only the common base, and are joined with the chosen class once that is known.
"""

from typing import Any


def extended(chosen: type, *subclasses: type) -> type:
    """A class with the methods of `subclasses`, whose `super()` calls reach `chosen`."""
    return type(chosen.__name__, (*subclasses, chosen), {})


def rebuild_runner(worker: Any, subclass: type) -> None:
    """Give a vLLM worker a model runner of `subclass`. Call it before the worker loads a model."""
    runner_class = extended(type(worker.model_runner), subclass)
    del worker.model_runner  # frees its buffers first
    with worker._maybe_get_memory_pool_context(tag="runtime"):  # as for the first, so that sleep finds them
        worker.model_runner = runner_class(worker.vllm_config, worker.device)


def rebuild_speculator(runner: Any, subclasses: list[type]) -> None:
    """Give a model runner a speculator of all these `subclasses`. Call it before the drafter loads."""
    if subclasses:
        speculator_class = extended(type(runner.speculator), *subclasses)
        del runner.speculator
        runner.speculator = speculator_class(runner.vllm_config, runner.device)
