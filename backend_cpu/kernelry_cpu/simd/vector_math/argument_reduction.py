"""An angle as whole quarter turns and a rest of at most about π / 4 either way.

The rest may be 2^-61 of a radian, and must be right to its own last bit even then. So π / 2 is
needed to far more digits than a float has: in a few pieces for an angle within `reach` (Cody and
Waite's method), and to over a thousand bits for the largest (Payne and Hanek's).
"""

import math
from typing import NamedTuple

from kernelry_cpu.simd.elements import FLOAT32, FLOAT64, UINT64
from kernelry_cpu.simd.vector_math.arithmetic import exact_sum, ordered_sum, wide_product
from kernelry_cpu.simd.vector_math.constants import PI, high_and_low, pieces
from kernelry_cpu.simd.vector_math.formats import FORMATS, bits_of
from kernelry_cpu.simd.vectors import Vec


class Angle(NamedTuple):
    # Unsigned, and right in its lowest two bits.
    quarters: Vec
    rest: Vec
    # What rounding took from `rest`, or 0 if that was not asked for.
    low: Vec


class _Pieces(NamedTuple):
    """Of π / 2. Taking multiples of the `exact` ones from an angle within `reach` never rounds."""

    reach: float
    exact: list[float]
    inexact: list[float]


def _cut(reach: float, exact: int, *places: int) -> _Pieces:
    parts = pieces(PI / 2, *places)
    return _Pieces(reach, parts[:exact], parts[exact:])


_FUSED = {FLOAT32: _cut(2.0**16, 1, 23, 47), FLOAT64: _cut(2.0**32, 1, 52, 105)}
# In float64, and short enough for exact products. Pieces of float32 would reach too little.
_UNFUSED = _cut(2.0**20, 2, 32, 53, 86)

# The bits of 2 / π in words of 64, after one word of zeros.
_WORDS = 20
_BITS = math.floor(2 / PI * 2 ** (64 * (_WORDS - 1)))
_TWO_OVER_PI = [_BITS >> 64 * i & 2**64 - 1 for i in reversed(range(_WORDS))]


def _pieces_for(x: Vec) -> _Pieces:
    return _FUSED[x.dtype] if x.f.target.full_floats else _UNFUSED


def reach(x: Vec) -> float:
    """The largest angle of this type for `near_angle`."""
    return _pieces_for(x).reach


def near_angle(size: Vec, *, with_low: bool = False) -> Angle:
    if size.dtype == FLOAT32 and not size.f.target.full_floats:
        return _narrowed(near_angle(size.astype(FLOAT64)))
    parts, rounder = _pieces_for(size), FORMATS[size.dtype].rounder
    biased = size.multiply_add(2 / math.pi, rounder)
    n = biased - rounder
    exact = _less(size, n, parts.exact)
    if not with_low:
        return Angle(bits_of(biased), _less(exact, n, parts.inexact), size.like(0.0))
    product, product_low = wide_product(n, size.like(-parts.inexact[0]))
    rest, low = exact_sum(exact, product)
    return Angle(
        bits_of(biased), *ordered_sum(rest, _less(low + product_low, n, parts.inexact[1:]))
    )


def _less(x: Vec, n: Vec, parts: list[float]) -> Vec:
    for part in parts:
        x = n.multiply_add(-part, x)
    return x


def _narrowed(angle: Angle) -> Angle:
    rest = angle.rest.astype(FLOAT32)
    low = (angle.rest - rest.astype(FLOAT64)).astype(FLOAT32)
    return Angle(angle.quarters.astype(bits_of(rest).dtype), rest, low)


def far_angle(size: Vec) -> Angle:
    """For any angle from 1 up. It loops, so it belongs in a slow path."""
    if size.dtype == FLOAT32:
        return _narrowed(far_angle(size.astype(FLOAT64)))
    bits = bits_of(size.at_least(1.0))
    mantissa = bits & 2**52 - 1 | 2**52
    # Earlier bits of 2 / π only add whole turns.
    first, second, third = _window((bits >> 52) - 1013)
    # The product counts quarter turns, with two bits before the point and 126 after.
    middle = mantissa * second
    lower = middle + _upper_product(mantissa, third)
    carry = Vec.of_condition(lower < middle).astype(UINT64)
    # Half a quarter more, and less again below, rounds to the nearest.
    upper = mantissa * first + _upper_product(mantissa, second) + carry + 2**61

    turns = _fraction(upper << 2 >> 12, 1.0) - 0.5
    turns, low = ordered_sum(turns, _fraction((upper << 54 | lower >> 10) >> 12, 2.0**-52))
    low += _fraction(lower << 42 >> 12, 2.0**-104)
    quarter, quarter_low = high_and_low(PI / 2, FLOAT64)
    rest, error = wide_product(turns, size.like(quarter))
    error = turns.multiply_add(quarter_low, low.multiply_add(quarter, error))
    # An infinite angle has no rest.
    return Angle(upper >> 62, *ordered_sum(rest, size.multiply_add(0.0, error)))


def _window(start: Vec) -> list[Vec]:
    """Three words of `_TWO_OVER_PI`, from each lane's own bit on."""
    f = start.f
    table = f.stack(_WORDS, UINT64)
    for i, word in enumerate(_TWO_OVER_PI):
        f.do(f"store i64 {word}, {table + i}")
    skipped, shift = start >> 6, start & 63

    with f.loop(0, _WORDS, carry=[start.like(0)] * 4) as loop:
        moves = Vec.of_int(loop.index, UINT64) < skipped + 4
        following = [*loop.values[1:], (table + loop.index).broadcast()]
        loop.values = [moves.select(*pair) for pair in zip(following, loop.values, strict=True)]
    words = loop.values
    return [words[i] << shift | words[i + 1] >> 1 >> 63 - shift for i in range(3)]


def _upper_product(mantissa: Vec, word: Vec) -> Vec:
    """The bits of the product beyond the first 64."""
    (a, a_low), (b, b_low) = ((x >> 32, x & 2**32 - 1) for x in (mantissa, word))
    crossed = a_low * b + (a_low * b_low >> 32)
    return a * b + (crossed >> 32) + (a * b_low + (crossed & 2**32 - 1) >> 32)


def _fraction(bits: Vec, unit: float) -> Vec:
    """52 bits as the digits after the point, times a power of two."""
    return (bits | FORMATS[FLOAT64].bits(unit)).bitcast(FLOAT64) - unit
