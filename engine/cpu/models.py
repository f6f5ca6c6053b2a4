"""Which of vLLM's implementations of a model the CPU platform runs."""

from vllm.model_executor.models import ModelRegistry


def prefer_native_models() -> None:
    """By default these run on Transformers, whose layers our kernels can neither replace nor replay."""
    from vllm.model_executor.models.llama import LlamaForCausalLM

    # Given a class rather than its name, vLLM need not import itself again in a subprocess to inspect it.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    ModelRegistry.register_model("Qwen2ForCausalLM", "vllm.model_executor.models.qwen2:Qwen2ForCausalLM")
