"""NumPy and PyTorch replacements for the Triton kernels that vLLM launches on every step.

Without a GPU, Triton interprets each kernel in Python, at about 200 ms a step. Each function here takes
the arguments of the vLLM function or kernel that it names, in the same order, and gives the same result,
random draws included. Kernels that have no replacement keep running in the interpreter.

vLLM numbers a request in two ways. Its *row* is its place in this step's batch, and its *slot* is its place
in the state that lasts from step to step. `idx_mapping[row]` is the slot. In the shape comments, [requests]
is indexed by row and [slots] by slot, and a buffer may be longer than this step needs. A *cache slot* is
another thing: the place of one token's key and value in the KV cache.
"""

from vllm.triton_utils.dispatcher import register_kernels

# Importing a module adds its functions to REPLACEMENTS.
from foredraft.engine.cpu.step import (  # noqa: F401
    batch,
    block_drafters,
    block_tables,
    logits,
    ngram,
    sampling,
    stepwise_drafters,
    suffix,
)
from foredraft.engine.cpu.step.registry import REPLACEMENTS

__all__ = ["REPLACEMENTS", "install"]


def install() -> None:
    """Make vLLM call the replacements."""
    register_kernels(REPLACEMENTS)
