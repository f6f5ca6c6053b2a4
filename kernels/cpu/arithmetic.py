"""Scalar functions that the kernels share."""

import numpy as np
from numba import njit
from numba.extending import register_jitable

from foredraft.kernels.cpu.pointers import float_from_bits

# Between these, e**x is a normal float32.
_LOWEST_EXPONENT = np.float32(-87.0)
_HIGHEST_EXPONENT = np.float32(88.0)

_LOG2_E = np.float32(1.4426950408889634)
# ln 2 is the first less the second. The first has so few bits that its product with an exponent is exact.
_LN2_ROUNDED = np.float32(0.693359375)
_LN2_EXCESS = np.float32(2.1219444005469057e-4)

_FLOAT32_BIAS = 127
_FLOAT32_MANTISSA_BITS = 23


@register_jitable(error_model="numpy")
def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up. Python and compiled code can both call it."""
    return -(-dividend // divisor)


@njit(inline="always")
def exp(x: np.float32) -> np.float32:
    """e**x to about one unit in the last place, in a form that LLVM vectorises.

    With x = n ln 2 + r for a whole n and a small r, the result is 2**n times the Taylor series of e**r.
    """
    x = min(max(x, _LOWEST_EXPONENT), _HIGHEST_EXPONENT)
    n = np.floor(x * _LOG2_E + np.float32(0.5))
    r = (x - n * _LN2_ROUNDED) + n * _LN2_EXCESS
    series = np.float32(1 / 720) + r * np.float32(1 / 5040)
    series = np.float32(1 / 120) + r * series
    series = np.float32(1 / 24) + r * series
    series = np.float32(1 / 6) + r * series
    series = np.float32(1 / 2) + r * series
    series = np.float32(1) + r * series
    series = np.float32(1) + r * series
    power_of_two = float_from_bits(np.int32((np.int32(n) + _FLOAT32_BIAS) << _FLOAT32_MANTISSA_BITS))
    result: np.float32 = series * power_of_two
    return result
