"""NumPy and PyTorch stand-ins for the Triton kernels that vLLM launches on every step.

Without a GPU, Triton interprets each kernel in Python, at about 200 ms a step. Each function here takes
the arguments of the vLLM function or kernel that it names, and gives the same result, random draws
included. Kernels that are not listed keep running in the interpreter.
"""

from vllm.triton_utils.dispatcher import register_kernels

from foredraft.engine.cpu.step import batch, blocks, heads, logits, lookup, sampling
from foredraft.engine.cpu.step.registry import REPLACEMENTS

__all__ = ["REPLACEMENTS", "batch", "blocks", "heads", "install", "logits", "lookup", "sampling"]


def install() -> None:
    register_kernels(REPLACEMENTS)
