"""Keep settings that change no compiled code out of the key of vLLM's compile cache.

vLLM hashes all of `additional_config`. Some of Foredraft's settings there change while replicas keep running,
and the next replica on the node would then compile the same model again.

Relies on vLLM hashing what `additional_config.compile_factors()` returns if there is such a method, and on
the object reaching the workers, and the configurations that vLLM derives from theirs, with its class.
"""

from typing import Any

from foredraft.cluster.engine_settings import SECTION

# Only code outside the models reads these: the step's timer, the drafter's link, its allocator, and learning.
_NOT_COMPILED = ("capture_text", "deadline_ms", "gpu_share", "learns")


class AdditionalConfig(dict[str, Any]):
    """vLLM's `additional_config`. It stays a dictionary, since some models read options from it."""

    def compile_factors(self) -> dict[str, object]:
        """Return what goes into the key."""
        settings = {name: value for name, value in self[SECTION].items() if name not in _NOT_COMPILED}
        return {**self, SECTION: settings}
