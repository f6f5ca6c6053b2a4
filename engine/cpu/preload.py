"""What the fork server does once, for the engine and all its ranks."""

from importlib import import_module

from foredraft.engine.cpu.prefork import use_start_method
from foredraft.engine.startup import without_collection

with without_collection():
    for module in ("vllm.v1.engine.core", "foredraft.engine.cpu.worker", "foredraft.engine.cpu.step"):
        import_module(module)
use_start_method("fork")
