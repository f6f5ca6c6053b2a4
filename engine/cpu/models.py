"""How the CPU platform finds a model's class. Relies on the registry's `_run_in_subprocess`."""

from vllm.model_executor.models import ModelRegistry, registry


def prefer_native_models() -> None:
    # By default Llama runs on Transformers, whose layers our kernels can neither replace nor replay.
    ModelRegistry.register_model("LlamaForCausalLM", "vllm.model_executor.models.llama:LlamaForCausalLM")
    # vLLM imports itself again in a subprocess to inspect a class, so as not to start a GPU. There is none.
    registry._run_in_subprocess = lambda inspect: inspect()
