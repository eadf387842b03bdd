"""Conversions between element types, with a defined result for every value."""

from kernelry_cpu.simd.elements import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from kernelry_cpu.simd.vectors import Vec


def cast(x: Vec, dtype: DType) -> Vec:
    """As NumPy's `astype`. For float16 it gives a float32 that is yet to be rounded."""
    if dtype == FLOAT16:
        return _rounded_to_odd(x) if x.dtype == FLOAT64 else x.astype(FLOAT32)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    if dtype == UINT64:
        top = (x >= 2.0**63).select(x.f.vec(1 << 63, UINT64), x.f.vec(0, UINT64))
        return _truncated(top.is_true().select(x - 2.0**63, x), INT64).astype(UINT64) ^ top
    return _truncated(x, INT32 if dtype.itemsize < 4 or dtype == INT32 else INT64).astype(dtype)


def _truncated(x: Vec, dtype: DType) -> Vec:
    """C leaves NaN and values out of range open. They give the most negative number, as on x86."""
    limit = 1 << (8 * dtype.itemsize - 1)
    return (abs(x) < float(limit)).select(x, x.like(-float(limit))).astype(dtype)


def _rounded_to_odd(x: Vec) -> Vec:
    """A float32 whose last bit says that digits were lost, so that rounding it again is right."""
    nearest = x.astype(FLOAT32)
    back, bits = nearest.astype(FLOAT64), nearest.bitcast(INT32)
    towards_zero = (abs(back) > abs(x)).select(bits - 1, bits)
    return back.differs(x).select(towards_zero | 1, bits).bitcast(FLOAT32)
