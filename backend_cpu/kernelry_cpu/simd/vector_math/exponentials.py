"""exp(x) = 2^n * exp(r), where x = n ln 2 + r, and r is at most ln 2 / 2 either way.

float32 is tuned for neural networks, and gives up a little accuracy for fewer instructions.
"""

import math
from typing import NamedTuple

from kernelry_cpu.simd.elements import FLOAT32, FLOAT64
from kernelry_cpu.simd.vector_math.arithmetic import ordered_sum, polynomial
from kernelry_cpu.simd.vector_math.constants import LN2, pieces
from kernelry_cpu.simd.vector_math.formats import (
    FORMATS,
    bits_of,
    lowest_bits_as_exponent,
    two_to,
    with_sign_of,
)
from kernelry_cpu.simd.vectors import Vec

# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
LN2_PARTS = {FLOAT32: [355 / 512, math.log(2) - 355 / 512], FLOAT64: pieces(LN2, 41)}
# (exp(r) - 1 - r) / r², fitted to a relative error in exp(r) - 1 of 1e-8 and 2e-17.
EXP_TAIL = {
    FLOAT32: [0.49999997, 0.16666506, 0.041667137, 0.008369118, 0.0013888879],
    FLOAT64: [
        *(0.5000000000000006, 0.16666666666666646, 0.04166666666657608),
        *(0.008333333333361562, 0.001388888893146693, 0.00019841269767743592),
        *(2.480150551333304e-05, 2.7557371368613463e-06, 2.762592764303728e-07),
        2.5063521902074907e-08,
    ],
}
# exp(r); in float32, fitted by itself with one term less, to 9e-8.
_EXP = {
    FLOAT32: [1.0, 0.9999997, 0.49999148, 0.16667639, 0.041898247, 0.008290267],
    FLOAT64: [1.0, 1.0, *EXP_TAIL[FLOAT64]],
}
# Beyond these, exp(x) rounds to 0 and to infinity.
_RANGE = {FLOAT32: (-104.0, 89.0), FLOAT64: (-745.2, 710.0)}


class Reduced(NamedTuple):
    """x = n ln 2 + high + low, where `high` is exact."""

    n: Vec
    high: Vec
    low: Vec


def rounded(x: Vec, factor: float) -> Vec:
    """The whole number nearest to a small x * factor."""
    rounder = FORMATS[x.dtype].rounder
    return x.multiply_add(factor, rounder) - rounder


def reduced(x: Vec) -> Reduced:
    high, low = LN2_PARTS[x.dtype]
    n = rounded(x, 1 / math.log(2))
    return Reduced(n, n.multiply_add(-high, x), n * -low)


def less_powers_of_two(x: Vec, n: Vec) -> Vec:
    high, low = LN2_PARTS[x.dtype]
    return n.multiply_add(-low, n.multiply_add(-high, x))


def times_two_to(x: Vec, whole: Vec) -> Vec:
    """In two steps, since the power may be out of range where the result is not."""
    if x.dtype == FLOAT32:
        half = rounded(whole, 0.5)
        return x * two_to(half) * two_to(whole - half)
    form = FORMATS[x.dtype]
    return _times_biased(x, whole + (form.rounder + 2 * form.bias))


def _times_biased(x: Vec, biased: Vec) -> Vec:
    """x * 2^n, from the sum of n, twice the bias and the rounder."""
    bits, shift = bits_of(biased), FORMATS[x.dtype].mantissa_bits
    half = bits >> 1 << shift
    return x * half.bitcast(x.dtype) * ((bits << shift) - half).bitcast(x.dtype)


def _split_exponential(x: Vec) -> tuple[Vec, Vec]:
    """(n, p) such that exp(x) = 2^n * (1 + p), with p small."""
    n = rounded(x, 1 / math.log(2))
    rest = less_powers_of_two(x, n)
    return n, rest * polynomial(rest, [1.0, *EXP_TAIL[x.dtype]])


def _beyond_linear(high: Vec, low: Vec) -> Vec:
    """exp(high + low) - 1 - high."""
    r = high + low
    return (r * r).multiply_add(polynomial(r, EXP_TAIL[r.dtype]), low)


def exp_of_negative(x: Vec) -> Vec:
    """`exp` for x <= 0, in fewer instructions."""
    form = FORMATS[x.dtype]
    # The power of two is raised by this much, and the polynomial lowered, to reach the denormals.
    lift = form.mantissa_bits + 2
    offset = form.rounder + form.bias + lift
    # At the bound the power's bits are all zero, which gives 0 without a slow underflow.
    x = x.at_least(-(form.bias + lift) * math.log(2))
    biased = x.multiply_add(1 / math.log(2), offset)
    rest = less_powers_of_two(x, biased - offset)
    lowered = polynomial(rest, [coefficient / 2**lift for coefficient in _EXP[x.dtype]])
    return lowered * lowest_bits_as_exponent(biased)


def exp(x: Vec) -> Vec:
    form, (lowest, highest) = FORMATS[x.dtype], _RANGE[x.dtype]
    # Lanes that give 0 are kept out of the arithmetic, since underflow is very slow on x86.
    vanishes, zero = x < lowest, x.like(0.0)
    x = vanishes.select(zero, x).at_most(highest)
    if x.dtype == FLOAT32:
        n, p = _split_exponential(x)
        return vanishes.select(zero, times_two_to(p + 1.0, n))
    offset = form.rounder + 2 * form.bias
    biased = x.multiply_add(1 / math.log(2), offset)
    y = polynomial(less_powers_of_two(x, biased - offset), _EXP[x.dtype])
    return vanishes.select(zero, _times_biased(y, biased))


def exp_of_sum(x: Vec, correction: Vec) -> Vec:
    """exp(x + correction). Only the last step rounds much, so what a float can hold is exact."""
    (lowest, highest), zero = _RANGE[x.dtype], x.like(0.0)
    vanishes = x < lowest
    n, high, low = reduced(vanishes.select(zero, x).at_most(highest))
    low += (abs(x) < -lowest).select(correction, zero)
    y, error = ordered_sum(x.like(1.0), high)
    return vanishes.select(zero, times_two_to(y + (error + _beyond_linear(high, low)), n))


def expm1(x: Vec) -> Vec:
    highest = _RANGE[x.dtype][1]
    if x.dtype == FLOAT32:
        n, p = _split_exponential(x.at_least(-20.0).at_most(highest))
        half = two_to(n - 1.0)
        return with_sign_of(half.multiply_add(p, half - 0.5) * 2.0, x)
    n, high, low = reduced(x.at_least(-40.0).at_most(highest))
    y = (1.0 - two_to(-n.at_most(60.0)) + high) + _beyond_linear(high, low)
    return with_sign_of(times_two_to(y, n), x)


def sigmoid(x: Vec) -> Vec:
    # Past 40 the result is 1 either way, and a denormal on the way there would be slow.
    small = exp_of_negative(-abs((x > 40.0).select(x.like(40.0), x)))
    return (x < 0.0).select(small, x.like(1.0)) / (small + 1.0)
