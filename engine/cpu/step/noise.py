"""vLLM's counter-based random numbers, so that a seed draws here what it draws in the Triton kernels."""

from typing import Any

import numpy as np

_WORD = 0xFFFFFFFF


def _murmur_round(state: Any, word: Any) -> Any:
    word = word * np.uint32(0xCC9E2D51)
    state = state ^ ((word << 15 | word >> 17) * np.uint32(0x1B873593))
    return (state << 13 | state >> 19) * np.uint32(5) + np.uint32(0xE6546B64)


def gumbel(seed: int, position: int, size: int) -> Any:
    """float32 Gumbel noise for token ids 0 to `size`, from MurmurHash3 of (seed, position, token id)."""
    state = np.zeros(1, np.uint32)
    for word in (seed, seed >> 32, position):
        state = _murmur_round(state, np.array([word & _WORD], np.uint32))
    state = _murmur_round(state, np.arange(size, dtype=np.uint32)) ^ np.uint32(16)
    state = (state ^ state >> 16) * np.uint32(0x85EBCA6B)
    state = (state ^ state >> 13) * np.uint32(0xC2B2AE35)
    state ^= state >> 16
    high, low = (state >> 16).astype(np.float32), (state & 0xFFFF).astype(np.float32)
    uniform = high * np.float32(2**-16) + (low + np.float32(0.5)) * np.float32(2**-32)
    return -np.log(-np.log1p(-np.minimum(uniform, np.float32(1 - 2**-24))))


def uniform(seed: int, position: int) -> float:
    """Triton's `tl.rand`, which is Philox 4x32 with ten rounds, kept above zero."""
    key = (seed & _WORD, seed >> 32 & _WORD)
    a, b, c, d = position & _WORD, position >> 32, 0, 0
    for _ in range(10):
        left, right = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = right >> 32 ^ b ^ key[0], right & _WORD, left >> 32 ^ d ^ key[1], left & _WORD
        key = ((key[0] + 0x9E3779B9) & _WORD, (key[1] + 0xBB67AE85) & _WORD)
    return float(np.float32(max(min(a, _WORD - a), 1)) * np.float32(4.6566127342e-10))
