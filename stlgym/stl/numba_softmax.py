"""Log-sum-exp in pieces that vectorise.

A soft maximum is kept as a pair (top, total) that stands for top + tau log(total), where top is the largest member.
Only differences from it are divided by tau, so large values lose no precision. `rate` is 1 / tau.
"""

import math

import numpy as np

from stlgym.jit import kernel

_inline = kernel(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
_polynomial = kernel(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, fastmath={"contract"})

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # their sum is ln 2; multiples of the first are exact
_ROUNDER = 1.5 * 2.0**52  # adding it rounds to a whole number, which is then in the low bits
_NEGLIGIBLE = 700.0  # exp(-700) is about the smallest normal float64
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


@_polynomial
def decay(x: float) -> float:
    """exp(-x) for x >= 0, within 2 ulp. NaN, which is the gap between two infinities, gives 0."""
    small = x < _NEGLIGIBLE
    x = x if small else 0.0
    shifted = _ROUNDER - x * (1 / math.log(2.0))
    whole = shifted - _ROUNDER
    r = (-x - whole * _LN2_HIGH) - whole * _LN2_LOW
    r2 = r * r
    even = 1 / 2 + r2 * (1 / 24 + r2 * (1 / 720 + r2 * (1 / 40320 + r2 * (1 / 3628800 + r2 * (1 / 479001600)))))
    odd = 1 / 6 + r2 * (1 / 120 + r2 * (1 / 5040 + r2 * (1 / 362880 + r2 * (1 / 39916800 + r2 * (1 / 6227020800)))))
    power = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)
    return (1.0 + (r + r2 * (even + r * odd))) * (power if small else 0.0)


@_polynomial
def log(x: float) -> float:
    """ln x for a positive normal x, and a finite number for 0. It is 2 atanh((m - 1) / (m + 1)) for a mantissa m."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    y = z * z
    tail = 1 / 11 + y * (1 / 13 + y * (1 / 15 + y * (1 / 17 + y * (1 / 19))))
    series = 1.0 + y * (1 / 3 + y * (1 / 5 + y * (1 / 7 + y * (1 / 9 + y * tail))))
    return np.int32(exponent) * math.log(2.0) + 2.0 * z * series


@_inline
def merge(top: float, total: float, other_top: float, other_total: float, rate: float) -> tuple[float, float]:
    """The pair of the union of two pairs' members."""
    weight = decay(abs(top - other_top) * rate)
    first = top >= other_top
    larger, smaller = total if first else other_total, other_total if first else total
    return top if first else other_top, larger + smaller * weight
