"""Whole numbers, signs and neighbours. All of these are exact."""

from kernelry_cpu.simd.vector_math.formats import FORMATS, bits_of, with_sign_of
from kernelry_cpu.simd.vectors import Vec


def _nearest_by_adding(x: Vec) -> Vec:
    whole, size = 2.0 ** FORMATS[x.dtype].mantissa_bits, abs(x)
    return (size < whole).select(with_sign_of(size + whole - whole, x), x)


def _floor_by_adding(x: Vec) -> Vec:
    y = _nearest_by_adding(x)
    return (y > x).select(y - 1.0, y)


def nearest(x: Vec) -> Vec:
    """Halves go to the even neighbour."""
    return x.intrinsic("roundeven") if x.f.target.full_floats else _nearest_by_adding(x)


def floor(x: Vec) -> Vec:
    return x.intrinsic("floor") if x.f.target.full_floats else _floor_by_adding(x)


def sign(x: Vec) -> Vec:
    return (abs(x) > 0.0).select(with_sign_of(x.like(1.0), x), abs(x))


def next_after(a: Vec, b: Vec) -> Vec:
    bits = bits_of(a)
    stepped = ((a < b) ^ (a < 0.0)).select(bits + 1, bits - 1).bitcast(a.dtype)
    y = a.equals(0.0).select(with_sign_of(bits.like(1).bitcast(a.dtype), b), stepped)
    return ((a < b) | (a > b)).select(y, a.is_nan().select(a, b))
