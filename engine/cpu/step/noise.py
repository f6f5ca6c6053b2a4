"""vLLM's counter-based random numbers, so that a seed draws here what it draws in the Triton kernels.

Each number is a hash of a request's seed and a position, so there is no generator and no state.
"""

import numpy as np
from numpy.typing import NDArray

_Words = NDArray[np.uint32]

_WORD_MASK = 0xFFFFFFFF
_HASHED_BYTES = np.uint32(16)  # the seed's two words, the position and the token id
_LARGEST_BELOW_ONE = np.float32(1 - 2**-24)

_PHILOX_ROUNDS = 10
_PHILOX_MULTIPLIER_A = 0xD2511F53
_PHILOX_MULTIPLIER_C = 0xCD9E8D57
_PHILOX_LOW_KEY_STEP = 0x9E3779B9
_PHILOX_HIGH_KEY_STEP = 0xBB67AE85
_INT31_TO_UNIT = np.float32(4.6566127342e-10)  # just under 2**-31, so that the product stays below 1


def gumbel(seed: int, position: int, vocab_size: int) -> NDArray[np.float32]:
    """Gumbel noise for each token id, from the MurmurHash3 of (seed, position, token id)."""
    state = np.zeros(1, np.uint32)
    for word in (seed, seed >> 32, position):
        state = _murmur_mix(state, np.array([word & _WORD_MASK], np.uint32))
    state = _murmur_mix(state, np.arange(vocab_size, dtype=np.uint32))
    hashes = _murmur_finish(state)
    high = (hashes >> 16).astype(np.float32)
    low = (hashes & 0xFFFF).astype(np.float32)
    fraction = high * np.float32(2**-16) + (low + np.float32(0.5)) * np.float32(2**-32)
    exponential = -np.log1p(-np.minimum(fraction, _LARGEST_BELOW_ONE))
    noise: NDArray[np.float32] = -np.log(exponential)
    return noise


def _rotate_left(words: _Words, bits: int) -> _Words:
    return (words << np.uint32(bits)) | (words >> np.uint32(32 - bits))


def _murmur_mix(state: _Words, word: _Words) -> _Words:
    """Add one word to a MurmurHash3."""
    scrambled = _rotate_left(word * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    return _rotate_left(state ^ scrambled, 13) * np.uint32(5) + np.uint32(0xE6546B64)


def _murmur_finish(state: _Words) -> _Words:
    state = state ^ _HASHED_BYTES
    state = (state ^ (state >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    state = (state ^ (state >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return state ^ (state >> np.uint32(16))


def uniform(seed: int, position: int) -> float:
    """A number between 0 and 1: Triton's `tl.rand`, which is Philox 4x32, kept above zero."""
    low_key = seed & _WORD_MASK
    high_key = (seed >> 32) & _WORD_MASK
    # The four words of the counter.
    a = position & _WORD_MASK
    b = position >> 32
    c = 0
    d = 0
    for _ in range(_PHILOX_ROUNDS):
        product_a = _PHILOX_MULTIPLIER_A * a
        product_c = _PHILOX_MULTIPLIER_C * c
        a = (product_c >> 32) ^ b ^ low_key
        b = product_c & _WORD_MASK
        c = (product_a >> 32) ^ d ^ high_key
        d = product_a & _WORD_MASK
        low_key = (low_key + _PHILOX_LOW_KEY_STEP) & _WORD_MASK
        high_key = (high_key + _PHILOX_HIGH_KEY_STEP) & _WORD_MASK
    int31 = min(a, _WORD_MASK - a)  # Triton reads the word as signed, and inverts a negative one
    return float(np.float32(max(int31, 1)) * _INT31_TO_UNIT)
