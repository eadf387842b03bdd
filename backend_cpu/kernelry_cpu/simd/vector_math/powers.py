"""Powers, and the root of a sum of squares."""

import math

from kernelry_cpu.simd.elements import FLOAT32, FLOAT64
from kernelry_cpu.simd.values import Condition
from kernelry_cpu.simd.vector_math.arithmetic import horner, wide_product
from kernelry_cpu.simd.vector_math.exponentials import exp_of_sum, rounded, times_two_to
from kernelry_cpu.simd.vector_math.formats import (
    FORMATS,
    inverse_of_power,
    leading_power,
    with_sign_of,
)
from kernelry_cpu.simd.vector_math.logarithms import (
    log_beyond_range,
    log_near_one,
    split_logarithm,
    wide_log,
)
from kernelry_cpu.simd.vector_math.rounding import floor
from kernelry_cpu.simd.vectors import Vec


def _float32_power(size: Vec, b: Vec) -> tuple[Vec, Condition]:
    """size^b, and where `size` is finite and not 0."""
    n, m = split_logarithm(size)
    ordinary = (size > 0.0) & (size < math.inf)
    n = ordinary.select(n, log_beyond_range(size))
    log2 = log_near_one(m.astype(FLOAT64), 7).multiply_add(1 / math.log(2), n.astype(FLOAT64))
    exponent = (log2 * b.astype(FLOAT64)).at_least(-200.0).at_most(200.0)
    whole = rounded(exponent.astype(FLOAT32), 1.0)
    series = [math.log(2) ** k / math.factorial(k) for k in range(11)]
    y = horner(exponent - whole.astype(FLOAT64), series).astype(FLOAT32)
    return times_two_to(y, whole), ordinary


def _float64_power(size: Vec, b: Vec) -> tuple[Vec, Condition]:
    high, low = wide_log(size)
    ordinary = (size > 0.0) & (size < math.inf)
    exponent, error = wide_product(ordinary.select(high, log_beyond_range(size)), b)
    return exp_of_sum(exponent, low.multiply_add(b, error)), ordinary


def power(a: Vec, b: Vec) -> Vec:
    """As C's `pow`. The middle has extra digits, so results that a float can hold are exact."""
    size, one = abs(a), a.like(1.0)
    y, ordinary = (_float32_power if a.dtype == FLOAT32 else _float64_power)(size, b)
    y = size.equals(1.0).select(b.is_nan().select(b, one), y)
    half = b * 0.5
    odd_signed = floor(half).equals(half).select(y, with_sign_of(y, a))
    fractional = ((a < 0.0) & ordinary).select(a.like(math.nan), y)
    y = floor(b).equals(b).select(odd_signed, fractional)
    return (b.equals(0.0) | a.equals(1.0)).select(one, y)


def hypot(a: Vec, b: Vec) -> Vec:
    a, b, tiny = abs(a), abs(b), FORMATS[a.dtype].smallest_normal
    larger, smaller = a.at_least(b), (a < b).select(a, b)
    # In this unit, the larger square can neither overflow nor underflow.
    unit = leading_power(larger.at_least(tiny).at_most(1 / tiny))
    inverse = inverse_of_power(unit)
    x, y = larger * inverse, smaller * inverse
    root = x.multiply_add(x, y * y).intrinsic("sqrt") * unit
    return (a.equals(math.inf) | b.equals(math.inf)).select(a.like(math.inf), root)
