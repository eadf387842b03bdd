"""Functions of vectors, accurate to a few units in the last place. NaN stays NaN."""

import math

from kernelry_cpu.simd.values import Vec

# Adding this rounds to a whole number, which lands in the sum's lowest bits.
_ROUNDER = 1.5 * 2**23
# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def maximum(a: Vec, b: Vec) -> Vec:
    return b.is_nan().select(b, a.at_least(b))


def minimum(a: Vec, b: Vec) -> Vec:
    return b.is_nan().select(b, a.at_most(b))


def polynomial(x: Vec, coefficients: list[float]) -> Vec:
    """Lowest power first."""
    result = x.f.vec(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def _rounded(x: Vec, factor: float) -> Vec:
    return x.multiply_add(factor, _ROUNDER) - _ROUNDER


def _two_to(whole: Vec) -> Vec:
    return (whole + (_ROUNDER + 127)).with_bits("shl", 23)


def _split_exponential(x: Vec) -> tuple[Vec, Vec]:
    """(n, p) such that exp(x) = 2^n * (1 + p), with p small."""
    n = _rounded(x, 1 / math.log(2))
    rest = n.multiply_add(-_LN2_LOW, n.multiply_add(-_LN2_HIGH, x))
    return n, rest * polynomial(rest, [1 / math.factorial(k) for k in range(1, 8)])


def exp(x: Vec) -> Vec:
    # Lanes that give 0 are kept out of the arithmetic, since underflow is very slow on x86.
    vanishes, zero = x < -104.0, x.f.vec(0.0)
    n, p = _split_exponential(vanishes.select(zero, x).at_most(89.0))
    # 2^n itself may be out of range where the result is not.
    half = _rounded(n, 0.5)
    return vanishes.select(zero, (p + 1.0) * _two_to(half) * _two_to(n - half))


def expm1_of_negative(x: Vec) -> Vec:
    """exp(x) - 1 where x <= 0."""
    n, p = _split_exponential(x.at_least(-20.0).at_most(0.0))
    scale = _two_to(n)
    return scale.multiply_add(p, scale - 1.0)


def sigmoid(x: Vec) -> Vec:
    small = exp(-abs(x))
    return (x < 0.0).select(small, x.f.vec(1.0)) / (small + 1.0)


def tanh(x: Vec) -> Vec:
    t = expm1_of_negative(abs(x) * -2.0)
    return (t / (t + 2.0)).intrinsic("copysign", x)
