"""What the fork server does once, for the engine and all its ranks. Importing this module does it."""

from importlib import import_module

from foredraft.engine.cpu.prefork import use_start_method
from foredraft.engine.startup import without_collection

_MODULES = ("vllm.v1.engine.core", "foredraft.engine.cpu.worker", "foredraft.engine.cpu.step")

with without_collection():
    for module in _MODULES:
        import_module(module)
use_start_method("fork")  # so that the ranks inherit these imports from the engine
