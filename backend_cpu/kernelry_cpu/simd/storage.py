"""The types that are one thing in memory and another in registers: bool and float16."""

import math

from kernelry_cpu.simd.elements import BOOL, FLOAT16, FLOAT32, INT32, UINT8, UINT16, DType
from kernelry_cpu.simd.vectors import Vec

# float32 has this many more bits of mantissa, and this much more bias in its exponent.
_SPARE_BITS, _MORE_BIAS = 13, 112 << 23
_INFINITY, _NAN, _SMALLEST_NORMAL = 0x7C00, 0x7E00, 0x0400


def decoded(raw: Vec, dtype: DType) -> Vec:
    """What elements of `dtype` with these bits are in registers."""
    if dtype == BOOL:
        return raw.astype(BOOL)
    return _half_from_bits(raw) if dtype == FLOAT16 else raw


def encoded(value: Vec, dtype: DType) -> Vec:
    if dtype == BOOL:
        return value.astype(UINT8)
    return _bits_of_half(value) if dtype == FLOAT16 else value


def rounded(value: Vec, dtype: DType) -> Vec:
    """`value` as it would be after a store and a load."""
    return _half_from_bits(_bits_of_half(value)) if dtype == FLOAT16 else value


def _half_from_bits(raw: Vec) -> Vec:
    if raw.f.target.full_floats:
        return raw.bitcast(FLOAT16).astype(FLOAT32)
    bits = raw.astype(INT32)
    size = bits & 0x7FFF
    bias = (size >= _INFINITY).select(size.like(2 * _MORE_BIAS), size.like(_MORE_BIAS))
    small = (size.astype(FLOAT32) * 2.0**-24).bitcast(INT32)
    magnitude = (size < _SMALLEST_NORMAL).select(small, (size << _SPARE_BITS) + bias)
    return (magnitude | (bits ^ size) << 16).bitcast(FLOAT32)


def _bits_of_half(value: Vec) -> Vec:
    """To the nearest, with ties to even."""
    if value.f.target.full_floats:
        return value.astype(FLOAT16).bitcast(UINT16)
    size = abs(value)
    bits = size.bitcast(INT32)
    odd = (bits >> _SPARE_BITS) & 1
    normal = (bits + odd + ((1 << _SPARE_BITS - 1) - 1 - _MORE_BIAS)) >> _SPARE_BITS
    # The last bit of a sum with 0.5 is worth 2^-24, as a subnormal's is.
    small = (size + 0.5).bitcast(INT32) & 0xFFFF
    result = (size < 2.0**-14).select(small, normal.at_most(_INFINITY))
    result = (size <= math.inf).select(result, result.like(_NAN))
    return (result | (value.bitcast(INT32) >> 16) & 0x8000).astype(UINT16)
