"""log(x) = n ln 2 + log(1 + f), where x = 2^n * (1 + f), and 1 + f is within √2 of 1.

With s = f / (2 + f), log(1 + f) = 2s + 2s³ / 3 + 2s⁵ / 5 + ..., and 2s = f - sf. So the largest
term is f, which is exact. float32's `log` and `log1p` are tuned for speed, and sum the series in s.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from operator import add, and_, rshift, sub

from kernelry_cpu.simd.elements import FLOAT32, FLOAT64, integer_like
from kernelry_cpu.simd.vector_math.arithmetic import (
    exact_sum,
    ordered_sum,
    polynomial,
    wide_product,
)
from kernelry_cpu.simd.vector_math.constants import LN2, LN10, high_and_low, pieces
from kernelry_cpu.simd.vector_math.exponentials import LN2_PARTS, exp_of_sum
from kernelry_cpu.simd.vector_math.formats import FORMATS, with_sign_of
from kernelry_cpu.simd.vectors import Vec

# (log(1 + f) - 2s) / s³ in s², fitted to a relative error in the logarithm of 8e-10 and 1e-18,
_FROM_CUBE = {
    FLOAT32: [0.66666776, 0.39977577, 0.2987106],
    FLOAT64: [
        *(0.6666666666666734, 0.39999999999416275, 0.2857142874216446),
        *(0.22222198586828792, 0.18183563978085474, 0.1531405206804379),
        0.14795996389339913,
    ],
}
# and (log(1 + f) - 2s - 2s³ / 3) / s⁵, to 1e-20.
_FROM_FIFTH = [
    *(0.4000000000000226, 0.2857142857009687, 0.2222222252041713),
    *(0.1818178432298928, 0.153867594027929, 0.1325676865444265),
    0.1319679188589835,
]
_LOG10_OF_2 = {FLOAT32: pieces(LN2 / LN10, 16), FLOAT64: pieces(LN2 / LN10, 42)}


def _split_normal(x: Vec) -> tuple[Vec, Vec]:
    """(n, m) such that a positive normal x = 2^n * m, with m near 1."""
    form = FORMATS[x.dtype]
    lowest, shift = form.bits(math.sqrt(0.5)), form.mantissa_bits
    # float64's exponent stays biased, since few targets can shift a signed 64-bit number.
    kind, bias = ("i", 0) if x.dtype == FLOAT32 else ("u", form.bias)

    def on_bits(y: Vec, change: Callable[[Vec, int], Vec], operand: int) -> Vec:
        return change(y.bitcast(integer_like(x.dtype, kind)), operand).bitcast(x.dtype)

    shifted = on_bits(x, sub, lowest - (bias << shift))
    exponent = on_bits(shifted, rshift, shift)
    n = on_bits(exponent, add, form.bits(form.rounder)) - (form.rounder + bias)
    return n, on_bits(on_bits(shifted, and_, (1 << shift) - 1), add, lowest)


def split_logarithm(x: Vec) -> tuple[Vec, Vec]:
    """The same for any positive finite x."""
    form = FORMATS[x.dtype]
    denormal, lift = x < form.smallest_normal, form.mantissa_bits + 1
    n, m = _split_normal(denormal.select(x * 2.0**lift, x))
    return denormal.select(n - lift, n), m


def log_near_one(m: Vec, terms: int) -> Vec:
    s = (m - 1.0) / (m + 1.0)
    return s * polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)])


def log_beyond_range(x: Vec) -> Vec:
    """The logarithm of a zero, an infinity, a negative number or a NaN."""
    return x.equals(0.0).select(x.like(-math.inf), (x < 0.0).select(x.like(math.nan), x))


def _within_range(x: Vec, y: Vec) -> Vec:
    return ((x > 0.0) & (x < math.inf)).select(y, log_beyond_range(x))


def _series(m: Vec) -> tuple[Vec, Vec, Vec]:
    """(f, s, t) such that log(m) = f + st."""
    f = m - 1.0
    s = f / (m + 1.0)
    square = s * s
    return f, s, square.multiply_add(polynomial(square, _FROM_CUBE[m.dtype]), -f)


def _natural(n: Vec, m: Vec, correction: Vec | None = None) -> Vec:
    (f, s, t), (high, low) = _series(m), LN2_PARTS[m.dtype]
    small = n * low if correction is None else n.multiply_add(low, correction)
    return n.multiply_add(high, f + s.multiply_add(t, small))


def _binary(n: Vec, m: Vec) -> Vec:
    (f, s, t), scale = _series(m), float(1 / LN2 - 1)
    small = s * t
    return n + (f + (f + small).multiply_add(scale, small))


def _decimal(n: Vec, m: Vec) -> Vec:
    (f, s, t), (high, low) = _series(m), _LOG10_OF_2[m.dtype]
    # Most of 1 / ln 10 is a half, by which f is multiplied exactly.
    small = (s * t).multiply_add(float(1 / LN10), n * low)
    small = f.multiply_add(float(1 / LN10 - Fraction(1, 2)), small)
    return n.multiply_add(high, f.multiply_add(0.5, small))


def _logarithm(x: Vec, of_parts: Callable[[Vec, Vec], Vec]) -> Vec:
    return _within_range(x, of_parts(*split_logarithm(x)))


def _any_log(x: Vec) -> Vec:
    return _logarithm(x, _natural)


def log(x: Vec) -> Vec:
    if x.dtype == FLOAT32:
        (n, m), (high, low) = split_logarithm(x), LN2_PARTS[FLOAT32]
        return _within_range(x, n.multiply_add(high, n.multiply_add(low, log_near_one(m, 5))))
    usual = (x >= FORMATS[x.dtype].smallest_normal) & (x < math.inf)
    return x.f.patched(~usual, _natural(*_split_normal(x)), _any_log, x)


def log2(x: Vec) -> Vec:
    return _logarithm(x, _binary)


def log10(x: Vec) -> Vec:
    return _logarithm(x, _decimal)


def log_of_sum(x: Vec, correction: Vec, doublings: Vec | None = None) -> Vec:
    """log((x + correction) * 2^doublings), where x is not denormal."""
    n, m = _split_normal(x)
    return _within_range(x, _natural(n if doublings is None else n + doublings, m, correction / x))


def log1p(x: Vec) -> Vec:
    u = x + 1.0
    if x.dtype == FLOAT32:
        # The quotient undoes the rounding of 1 + x.
        return (u.equals(1.0) | u.equals(math.inf)).select(x, log(u) * (x / (u - 1.0)))
    return with_sign_of(log_of_sum(u, x - (u - 1.0)), x)


def logaddexp(a: Vec, b: Vec) -> Vec:
    larger, smaller = a.maximum(b), a.at_most(b)
    difference, error = exact_sum(smaller, -larger)
    # Equal infinities have no difference.
    ratio = a.equals(b).select(a.like(1.0), exp_of_sum(difference, error))
    return larger + log_of_sum(*ordered_sum(a.like(1.0), ratio))


def wide_log(x: Vec) -> tuple[Vec, Vec]:
    """Of a positive finite float64, as a sum of two that is right to about 64 bits."""
    n, m = split_logarithm(x)
    f, (divisor, divisor_low) = m - 1.0, ordered_sum(x.like(1.0), m)
    inverse = 1.0 / divisor
    s = f * inverse
    back, back_low = wide_product(s, divisor)
    s_low = (f - back - s.multiply_add(divisor_low, back_low)) * inverse

    square, square_low = wide_product(s, s)
    cube, cube_low = wide_product(square, s)
    factor, factor_low = high_and_low(Fraction(2, 3), FLOAT64)
    cubic, low = wide_product(cube, x.like(factor))
    low = square_low.multiply_add(s, cube_low).multiply_add(factor, low)
    # The series' slope carries what s lacks.
    low = s_low.multiply_add(polynomial(square, [2.0, 2.0, 2.0]), low)
    low = cube.multiply_add(polynomial(square, [factor_low, *_FROM_FIFTH]), low)

    ln2_high, ln2_low = LN2_PARTS[FLOAT64]
    high, first_error = ordered_sum(s + s, cubic)
    high, second_error = ordered_sum(n * ln2_high, high)
    return ordered_sum(high, n.multiply_add(ln2_low, first_error + second_error) + low)
