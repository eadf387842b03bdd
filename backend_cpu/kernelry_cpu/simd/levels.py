"""Rounding float32 of small magnitude. The last bit of a sum with 1.5 * 2**23 is worth 1."""

from kernelry_cpu.simd.elements import INT32
from kernelry_cpu.simd.vectors import Vec

_SHIFT, _SHIFT_BITS = 1.5 * 2**23, 0x4B400000


def bounded(x: Vec, low: Vec, high: Vec) -> Vec:
    """One instruction for each bound. NaN becomes `low`."""
    x = (x > low).select(x, low)
    return (x < high).select(x, high)


def whole(x: Vec) -> Vec:
    return x + _SHIFT - _SHIFT


def low_bits(x: Vec) -> Vec:
    """An int32 whose lowest 22 bits are those of the nearest integer."""
    return (x + _SHIFT).bitcast(INT32)


def nearest(x: Vec) -> Vec:
    return low_bits(x) - _SHIFT_BITS
