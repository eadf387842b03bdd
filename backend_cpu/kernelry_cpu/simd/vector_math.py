"""Functions of vectors, accurate to a few units in the last place. NaN stays NaN."""

import math
import struct

from kernelry_cpu.simd.values import Vec

# Adding this rounds to a whole number, which lands in the sum's lowest bits.
_ROUNDER = 1.5 * 2**23
# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS = 23


def maximum(a: Vec, b: Vec) -> Vec:
    return b.is_nan().select(b, a.at_least(b))


def minimum(a: Vec, b: Vec) -> Vec:
    return b.is_nan().select(b, a.at_most(b))


def polynomial(x: Vec, coefficients: list[float]) -> Vec:
    """Lowest power first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def _rounded(x: Vec, factor: float) -> Vec:
    return x.multiply_add(factor, _ROUNDER) - _ROUNDER


def _two_to(whole: Vec) -> Vec:
    return (whole + (_ROUNDER + 127)).with_bits("shl", _MANTISSA_BITS)


def _times_two_to(x: Vec, whole: Vec) -> Vec:
    # In two steps, since the power may be out of range where the result is not.
    half = _rounded(whole, 0.5)
    return x * _two_to(half) * _two_to(whole - half)


# (exp(r) - 1) / r for r up to ln 2 / 2 either way, fitted to a relative error of 1e-8,
_EXPM1 = [1.0, 0.49999997, 0.16666506, 0.041667137, 0.008369118, 0.0013888879]
# and exp(r) and 2^r, for r up to 1 / 2, to 9e-8.
_EXP = [1.0, 0.9999997, 0.49999148, 0.16667639, 0.041898247, 0.008290267]
_EXP2 = [1.0, 0.693147, 0.24022242, 0.055507336, 0.009671517, 0.0013264739]


def _less_powers_of_two(x: Vec, n: Vec) -> Vec:
    return n.multiply_add(-_LN2_LOW, n.multiply_add(-_LN2_HIGH, x))


def _split_exponential(x: Vec) -> tuple[Vec, Vec]:
    """(n, p) such that exp(x) = 2^n * (1 + p), with p small."""
    n = _rounded(x, 1 / math.log(2))
    rest = _less_powers_of_two(x, n)
    return n, rest * polynomial(rest, _EXPM1)


def exp_of_negative(x: Vec) -> Vec:
    """`exp` for x <= 0, in two thirds of the instructions."""
    # The power of two is raised by this much, and the polynomial lowered, to reach the denormals.
    lift = 25
    # At the bound the power's bits are all zero, which gives 0 without a slow underflow.
    x = x.at_least(-(127 + lift) * math.log(2))
    biased = x.multiply_add(1 / math.log(2), _ROUNDER + 127 + lift)
    rest = _less_powers_of_two(x, biased - (_ROUNDER + 127 + lift))
    lowered = polynomial(rest, [coefficient / 2**lift for coefficient in _EXP])
    return lowered * biased.with_bits("shl", _MANTISSA_BITS)


def exp(x: Vec) -> Vec:
    # Lanes that give 0 are kept out of the arithmetic, since underflow is very slow on x86.
    vanishes, zero = x < -104.0, x.like(0.0)
    n, p = _split_exponential(vanishes.select(zero, x).at_most(89.0))
    return vanishes.select(zero, _times_two_to(p + 1.0, n))


def expm1(x: Vec) -> Vec:
    n, p = _split_exponential(x.at_least(-20.0).at_most(89.0))
    half = _two_to(n - 1.0)
    return half.multiply_add(p, half - 0.5) * 2.0


def sigmoid(x: Vec) -> Vec:
    small = exp_of_negative(-abs(x))
    return (x < 0.0).select(small, x.like(1.0)) / (small + 1.0)


def tanh(x: Vec) -> Vec:
    t = expm1(abs(x) * -2.0)
    return (t / (t + 2.0)).intrinsic("copysign", x)


# erf(x) / x as a quotient of polynomials in x², fitted to a relative error of 2e-8.
_ERF_REACH = 3.9375
_ERF_NUMERATOR = [1.1283791, 0.19106804, 0.05282172, 0.0037901667, 0.0002847574, 2.0359287e-06]
_ERF_DENOMINATOR = [1.0, 0.50266236, 0.11436941, 0.015018747, 0.0011672401, 3.7939e-05]
# From 2 on, 1 - erf(x) as the eighth power of a polynomial in x - 2: GELU needs that difference.
_ERF_TAIL = [0.51139253, -0.28242147, 0.018857187, 0.017597008, -0.0035899545]


def erf(x: Vec) -> Vec:
    size = abs(x).at_most(_ERF_REACH)
    square = size * size
    y = size * polynomial(square, _ERF_NUMERATOR) / polynomial(square, _ERF_DENOMINATOR)
    tail = polynomial(size - 2.0, _ERF_TAIL)
    for _ in range(3):
        tail = tail * tail
    return (size > 2.0).select(x.like(1.0) - tail, y).intrinsic("copysign", x)


# log2(1 - erf(x)) / x for x >= 0, fitted to an error in erf of 2e-8. It falls without end.
_LOG_ERFC = [
    *(-1.6279086, -0.9184164, -0.14848162, 0.028253682),
    *(-0.0007746308, -0.0014894408, 0.00044550738, -4.535856e-05),
]


def one_plus_erf(x: Vec) -> Vec:
    """The heart of GELU: cheaper than `erf`, which must also keep its digits near 0."""
    size = abs(x)
    exponent = (size * polynomial(size, _LOG_ERFC)).at_least(-127.0)
    biased = exponent + (_ROUNDER + 127)
    rest = exponent - (biased - (_ROUNDER + 127))
    small = polynomial(rest, _EXP2) * biased.with_bits("shl", _MANTISSA_BITS)
    return (x < 0.0).select(small, 2.0 - small)


def one_plus_tanh(x: Vec) -> Vec:
    return sigmoid(x + x) * 2.0


def nearest(x: Vec) -> Vec:
    """Halves go to the even neighbour. Plain SSE has no instruction for this."""
    whole, size = float(1 << _MANTISSA_BITS), abs(x)
    return (size < whole).select((size + whole - whole).intrinsic("copysign", x), x)


def floor(x: Vec) -> Vec:
    y = nearest(x)
    return (y > x).select(y - 1.0, y)


def sign(x: Vec) -> Vec:
    return (abs(x) > 0.0).select(x.like(1.0).intrinsic("copysign", x), abs(x))


def _bits(x: float) -> int:
    return int(struct.unpack("i", struct.pack("f", x))[0])


def _split_logarithm(x: Vec) -> tuple[Vec, Vec]:
    """(n, m) such that a positive finite x = 2^n * m, with m near 1."""
    denormal, lowest = x < 2.0**-126, _bits(math.sqrt(0.5))
    shifted = denormal.select(x * 2.0**24, x).with_bits("sub", lowest)
    n = shifted.with_bits("ashr", _MANTISSA_BITS).with_bits("add", _bits(_ROUNDER)) - _ROUNDER
    m = shifted.with_bits("and", (1 << _MANTISSA_BITS) - 1).with_bits("add", lowest)
    return denormal.select(n - 24.0, n), m


def _log_near_one(m: Vec, terms: int) -> Vec:
    s = (m - 1.0) / (m + 1.0)
    return s * polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)])


def _log_beyond_range(x: Vec) -> Vec:
    """The logarithm of a zero, an infinity, a negative number or a NaN."""
    return x.equals(0.0).select(x.like(-math.inf), (x < 0.0).select(x.like(math.nan), x))


def log(x: Vec) -> Vec:
    n, m = _split_logarithm(x)
    y = n.multiply_add(_LN2_HIGH, n.multiply_add(_LN2_LOW, _log_near_one(m, 5)))
    return ((x > 0.0) & (x < math.inf)).select(y, _log_beyond_range(x))


def log1p(x: Vec) -> Vec:
    # The quotient undoes the rounding of 1 + x.
    u = x + 1.0
    return (u.equals(1.0) | u.equals(math.inf)).select(x, log(u) * (x / (u - 1.0)))


def power(a: Vec, b: Vec) -> Vec:
    """As C's `powf`. The middle is in float64, so results that a float can hold are exact."""
    size, one = abs(a), a.like(1.0)
    n, m = _split_logarithm(size)
    ordinary = (size > 0.0) & (size < math.inf)
    n = ordinary.select(n, _log_beyond_range(size))
    log2 = _log_near_one(m.widened(), 7).multiply_add(1 / math.log(2), n.widened())
    exponent = (log2 * b.widened()).at_least(-200.0).at_most(200.0)
    whole = _rounded(exponent.narrowed(), 1.0)
    series = [math.log(2) ** k / math.factorial(k) for k in range(11)]
    y = _times_two_to(polynomial(exponent - whole.widened(), series).narrowed(), whole)
    y = size.equals(1.0).select(b.is_nan().select(b, one), y)
    half = b * 0.5
    odd_signed = floor(half).equals(half).select(y, y.intrinsic("copysign", a))
    fractional = ((a < 0.0) & ordinary).select(a.like(math.nan), y)
    y = floor(b).equals(b).select(odd_signed, fractional)
    return (b.equals(0.0) | a.equals(1.0)).select(one, y)
