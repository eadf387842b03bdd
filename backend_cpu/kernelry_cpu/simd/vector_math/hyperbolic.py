"""The hyperbolic functions and their inverses."""

import math

from kernelry_cpu.simd.elements import FLOAT32
from kernelry_cpu.simd.vector_math.arithmetic import exact_sum, ordered_sum, polynomial
from kernelry_cpu.simd.vector_math.exponentials import (
    EXP_TAIL,
    LN2_PARTS,
    expm1,
    reduced,
    sigmoid,
    times_two_to,
)
from kernelry_cpu.simd.vector_math.formats import (
    FORMATS,
    inverse_of_power,
    lowest_bits_as_exponent,
    two_to,
    with_sign_of,
)
from kernelry_cpu.simd.vector_math.logarithms import log_of_sum
from kernelry_cpu.simd.vectors import Vec

# (tanh(r) - r) / r³ in r², for r up to 0.351, fitted to a relative error in tanh of 1e-17.
_TANH = [
    *(-0.33333333333332477, 0.13333333333107522, -0.05396825376454939),
    *(0.021869479633916934, -0.008863019738048592, 0.0035890662017902704),
    *(-0.001430409951264348, 0.000474017372040172),
]
# From here on, 1 is lost beside x².
_HUGE = 2.0**28


def _half_of_exponentials(size: Vec, sign: float) -> Vec:
    """(exp(size) + sign * exp(-size)) / 2, by the addition theorem for size = n ln 2 + r."""
    n, high, low = reduced(size.at_most((FORMATS[size.dtype].bias + 3) * math.log(2)))
    r, tail = high + low, EXP_TAIL[size.dtype]
    square = r * r
    cosh_less_one = square * polynomial(square, tail[::2])
    sinh_less_high = (r * square).multiply_add(polynomial(square, tail[1::2]), low)
    falling = two_to(n.at_most(32.0) * -2.0)
    of_cosh, lost = ordered_sum(size.like(1.0), falling * sign)
    of_sinh = falling.multiply_add(-sign, 1.0)
    small = of_cosh.multiply_add(cosh_less_one, of_sinh.multiply_add(sinh_less_high, lost))
    return times_two_to(of_sinh.multiply_add(high, of_cosh) + small, n - 1.0)


def sinh(x: Vec) -> Vec:
    return with_sign_of(_half_of_exponentials(abs(x), -1.0), x)


def cosh(x: Vec) -> Vec:
    return _half_of_exponentials(abs(x), 1.0)


def tanh(x: Vec) -> Vec:
    if x.dtype == FLOAT32:
        t = expm1(abs(x) * -2.0)
        return with_sign_of(t / (t + 2.0), x)
    form, (high, low) = FORMATS[x.dtype], LN2_PARTS[x.dtype]
    size, offset = abs(x).at_most(20.0), form.rounder + form.bias
    # size = n ln 2 / 2 + r, where n is rounded down so that nothing cancels below.
    biased = size.multiply_add(2 / math.log(2), -0.49) + offset
    n = biased - offset
    r = n.multiply_add(-low / 2, n.multiply_add(-high / 2, size))
    square = r * r
    t = (r * square).multiply_add(polynomial(square, _TANH), r)
    # With p = 2^n, tanh = (p - 1 + (p + 1) t) / (p + 1 + (p - 1) t). Most of that is 1 - 1 / p,
    # which is exact, and taking it out leaves only a small quotient to round.
    p = lowest_bits_as_exponent(biased)
    most = 1.0 - inverse_of_power(p)
    rest = (most + 2.0).multiply_add(t, -most) / (p - 1.0).multiply_add(t, p + 1.0)
    return with_sign_of(most + rest, x)


def one_plus_tanh(x: Vec) -> Vec:
    return sigmoid(x + x) * 2.0


def _log_of_parts(size: Vec, first: Vec, second: Vec) -> Vec:
    """log(1 + first + second), which for a huge size is log(2 size)."""
    huge, zero = size > _HUGE, size.like(0.0)
    total, low = exact_sum(first, second)
    u, error = exact_sum(size.like(1.0), total)
    return log_of_sum(
        huge.select(size, u), huge.select(zero, error + low), huge.select(size.like(1.0), zero)
    )


def asinh(x: Vec) -> Vec:
    size = abs(x)
    square = size * size
    excess = square / ((square + 1.0).intrinsic("sqrt") + 1.0)
    return with_sign_of(_log_of_parts(size, size, excess), x)


def acosh(x: Vec) -> Vec:
    excess = (x < 1.0).select(x.like(math.nan), x - 1.0)
    return _log_of_parts(x, excess, excess.multiply_add(excess, excess + excess).intrinsic("sqrt"))


def atanh(x: Vec) -> Vec:
    """Half the logarithm of (1 + x) / (1 - x), which is 1 + 2x + 2x² / (1 - x)."""
    size = abs(x)
    twice = size + size
    total, low = exact_sum(twice, twice * size / (1.0 - size))
    u, error = ordered_sum(x.like(1.0), total)
    y = (size > 1.0).select(x.like(math.nan), log_of_sum(u, error + low) * 0.5)
    return with_sign_of(y, x)
