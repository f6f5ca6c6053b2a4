"""How the CPU platform finds a model's class. Relies on the registry's `_run_in_subprocess`."""

from collections.abc import Callable
from typing import TypeVar

from vllm.model_executor.models import ModelRegistry, registry

_Result = TypeVar("_Result")


def prefer_native_models() -> None:
    """Make vLLM run its own Llama, and inspect models in this process."""
    # By default Llama runs on Transformers, whose layers our kernels can neither replace nor replay.
    ModelRegistry.register_model("LlamaForCausalLM", "vllm.model_executor.models.llama:LlamaForCausalLM")
    # vLLM imports itself again in a subprocess to inspect a class, so as not to start a GPU. There is none.
    registry._run_in_subprocess = _run_here


def _run_here(fn: Callable[[], _Result]) -> _Result:
    return fn()
