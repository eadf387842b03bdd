"""Constants to more digits than a float holds, summed from their series in integers."""

import math
from fractions import Fraction

import numpy as np

from kernelry_cpu.simd.elements import DType


def _arctangent(inverse: int, bits: int, *, hyperbolic: bool = False) -> Fraction:
    """Of 1 / `inverse`, to all but the last ten of `bits` bits."""
    total, term, k = 0, (1 << bits) // inverse, 0
    while term:
        total += term // (2 * k + 1) * (1 if hyperbolic else -1) ** k
        term, k = term // inverse**2, k + 1
    return Fraction(total, 1 << bits)


# By Machin's formula. Reducing the largest float64 takes 1216 of its bits.
PI = 16 * _arctangent(5, 1280) - 4 * _arctangent(239, 1280)
LN2 = 2 * _arctangent(3, 160, hyperbolic=True)
LN10 = 3 * LN2 + 2 * _arctangent(9, 160, hyperbolic=True)


def pieces(value: Fraction, *places: int) -> list[float]:
    """`value`, cut after each of these binary places.

    A short piece has an exact product with a small whole number. All are positive, if `value` is.

        pieces(PI, 3, 8) == [3.125, 0.015625, 0.000967653589...]
    """
    result = []
    for place in places:
        piece = Fraction(math.floor(value * 2**place), 2**place)
        result.append(float(piece))
        value -= piece
    return [*result, float(value)]


def high_and_low(value: Fraction, dtype: DType) -> tuple[float, float]:
    """The nearest float, and what it misses."""
    high = float(np.array(float(value), dtype))
    return high, float(value - Fraction(high))
