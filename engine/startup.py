"""Keep vLLM's start-up short and its log readable."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager

# Warnings about choices that Foredraft makes on purpose, on which an operator cannot act. Each logger's
# name maps to how those warnings begin.
EXPECTED: dict[str, tuple[str, ...]] = {
    "vllm.config.scheduler": ("Using custom scheduler class",),
    "vllm.config.speculative": ("Using custom speculative method",),
}
EXPECTED_ON_CPU: dict[str, tuple[str, ...]] = {
    "vllm.config.model": ("Your device",),
    "vllm.config.vllm": (
        "Enforce eager set",
        "Inductor compilation was disabled",
        "max_num_scheduled_tokens is set",
    ),
    "vllm.platforms.cpu": ("Reset SSM cache type",),  # with AVX-512 BF16, for layers that we do not run
    "vllm.utils.torch_utils": ("OMP_NUM_THREADS",),
    "vllm.v1.worker.cpu_worker": (
        "libtcmalloc",
        "libiomp",
        "Speculative decoding on CPU",
        "CPU backend doesn't",
    ),
    "torch.utils.cpp_extension": ("No CUDA runtime",),
}


class _HideMessages(logging.Filter):
    """Drops the messages that begin in one of the given ways."""

    def __init__(self, beginnings: tuple[str, ...]) -> None:
        super().__init__()
        self._beginnings = beginnings

    def filter(self, record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(self._beginnings)


def hide_warnings(expected: dict[str, tuple[str, ...]]) -> None:
    """Keep the `expected` warnings out of this process's log."""
    for name, beginnings in expected.items():
        logging.getLogger(name).addFilter(_HideMessages(beginnings))


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause garbage collection, and exempt all that exists afterwards from later collections.

    Start-up makes millions of lasting objects, which the collector would scan again and again.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
