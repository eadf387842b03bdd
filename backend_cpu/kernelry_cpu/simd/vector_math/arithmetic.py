"""Polynomials, and sums and products that also give what rounding took from them."""

from collections.abc import Sequence

from kernelry_cpu.simd.vector_math.formats import FORMATS, bits_of
from kernelry_cpu.simd.vectors import Vec, VecLike

# Beyond this many terms, a core waits for each step of Horner's rule with nothing else to do.
_LONGEST_CHAIN = 8


def horner(x: Vec, coefficients: Sequence[VecLike]) -> Vec:
    """Lowest power first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """A long one has two chains, for even and odd powers, up to the terms that decide its error."""
    if len(coefficients) <= _LONGEST_CHAIN:
        return horner(x, coefficients)
    square = x * x
    even, odd = horner(square, coefficients[2::2]), horner(square, coefficients[3::2])
    return horner(x, [*coefficients[:2], even, odd])


def ordered_sum(large: Vec, small: Vec) -> tuple[Vec, Vec]:
    """The rounded sum and its error. `large` is 0, or its exponent is at least that of `small`."""
    total = large + small
    return total, small - (total - large)


def exact_sum(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """The rounded sum and its error."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def halves(x: Vec) -> tuple[Vec, Vec]:
    """The upper half of the mantissa, and the rest."""
    high = (bits_of(x) & (-1 << FORMATS[x.dtype].mantissa_bits // 2 + 1)).bitcast(x.dtype)
    return high, x - high


def wide_product(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """The rounded product and its error, which is right to at least half its digits."""
    product = a * b
    if a.f.target.full_floats:
        return product, a.multiply_add(b, -product)
    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return product, a_low.multiply_add(b, a_high.multiply_add(b_low, a_high * b_high - product))
