"""Keeping vLLM's start-up short and its log readable."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager

# By logger: warnings about choices that Foredraft makes on purpose, on which an operator cannot act.
EXPECTED: dict[str, tuple[str, ...]] = {
    "vllm.config.scheduler": ("Using custom scheduler class",),
    "vllm.config.speculative": ("Using custom speculative method",),
}
EXPECTED_ON_CPU = {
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


class _Except(logging.Filter):
    def __init__(self, beginnings: tuple[str, ...]) -> None:
        super().__init__()
        self._beginnings = beginnings

    def filter(self, record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(self._beginnings)


def hide_warnings(expected: dict[str, tuple[str, ...]]) -> None:
    for name, beginnings in expected.items():
        logging.getLogger(name).addFilter(_Except(beginnings))


@contextmanager
def without_collection() -> Iterator[None]:
    """Start-up makes millions of lasting objects, which the collector would scan again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
