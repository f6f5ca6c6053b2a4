"""What the fork server does once for all of the tests' engines, each of which would spend seconds on it."""

import gc
import warnings
from importlib import import_module

import foredraft.engine.cpu.preload  # noqa: F401
from foredraft.engine.cpu import step
from foredraft.engine.startup import without_collection

MODULES = (
    "foredraft.engine.launch.configuration",
    "foredraft.engine.worker.extension",
    "foredraft.drafters.hosting.hosted",
    "foredraft.drafters.hosting.runner",
)
MODELS = ("llama", "llama_eagle3", "qwen3_dspark", "transformers", "mimo")

with without_collection(), warnings.catch_warnings(action="ignore"):
    for module in MODULES:
        import_module(module)
    for name in MODELS:
        import_module(f"vllm.model_executor.models.{name}")
    step.install()
    step.install = lambda: None
gc.unfreeze = lambda: None  # on its way out, vLLM would scan every object that the imports made
