"""The speculative method that a disaggregated target runs, as vLLM's configuration sees it."""

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig


class RemoteConfig(SpeculatorConfig):
    """No draft weights, no draft KV cache, and no limit on the target's context."""

    base_method = "ngram"  # the built-in method that likewise needs nothing of the engine
    speculator_class = "foredraft.engine.remote.RemoteSpeculator"
    supported_options = frozenset({"speculator_options"})
