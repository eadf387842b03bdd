"""An array of a sample in another dtype, with values that are hard for that dtype.

Real values keep their order, so what was sorted or symmetric stays so.
"""

import numpy as np

from kernelry.engine.data.dtypes import Array, DType
from kernelry.ops.sample_data import Rng, values
from kernelry.testing.comparison import converted

_SMALL, _HUGE = 9, 100
# Less than float32 can tell from 1, and far more than float64's tolerance.
_TRACE = 2.0**-28


def ordinary(rng: Rng, x: Array, dtype: DType) -> Array:
    """Small integers, or floats that use all of their digits."""
    if dtype.kind in "biu":
        return _small(x.real.astype(np.float64), dtype)
    if dtype.kind == "f":
        return converted(_with_more_digits(x.real.astype(np.float64)), dtype)
    if x.dtype.kind == "c":
        return converted(np.asarray(x.astype(np.complex128) * (1 + _TRACE)), dtype)
    # Libraries differ on complex infinities, and on the sides of a branch cut.
    moderate = np.where(np.abs(x) < _HUGE, x, np.where(x < 0, -_SMALL, _SMALL))
    real = _with_more_digits(moderate.astype(np.float64))
    distinct, places = np.unique(real, return_inverse=True)
    imaginary = values(rng, distinct.shape, np.float64)[places].reshape(x.shape)
    return converted(np.asarray(real + 1j * imaginary), dtype)


def few_parts(rng: Rng, x: Array, dtype: DType) -> Array:
    """Complex numbers that are often equal in one part or in both, or not finite in one."""
    parts = rng.choice([1, 1, 2, 2, np.inf, np.nan], (x.size, 2))
    return converted(parts.view(np.complex128).reshape(x.shape), dtype)


def whole_range(rng: Rng, x: Array, dtype: DType) -> Array:
    """Integers that overflow, use the sign bit, and differ by less than a float can tell."""
    distinct, places = np.unique(x.real, return_inverse=True)
    limits, count = np.iinfo(dtype), distinct.size
    anywhere = rng.integers(limits.min, limits.max, count, dtype, endpoint=True)
    inward = rng.integers(0, 4, count, dtype)
    drawn = np.choose(
        rng.integers(0, 4, count), [anywhere, anywhere, limits.min + inward, limits.max - inward]
    )
    return np.asarray(np.sort(drawn)[places]).reshape(x.shape)


def nearly_whole(rng: Rng, x: Array, dtype: DType) -> Array:
    """Values that float32 would make equal, or whole."""
    wide = x.real.astype(np.float64)
    whole = np.round(wide)
    return np.asarray(np.where(np.isfinite(wide), whole + (wide - whole) * _TRACE, wide), dtype)


def same_places(rng: Rng, x: Array, dtype: DType) -> Array:
    """For what may be indices. One from the end becomes one from the start if it must."""
    return converted(np.where(x < 0, ~x, x) if dtype.kind == "u" else x, dtype)


def _with_more_digits(x: Array) -> Array:
    # Whole numbers and halves are where ops have their kinks and ties.
    return np.where(x * 2 == np.round(x * 2), x, x * (1 + _TRACE))


def _small(x: Array, dtype: DType) -> Array:
    x = np.where(np.isnan(x), np.inf, x)  # NaN sorts last
    if dtype.kind == "b":
        return np.asarray(x > 0)
    sizes = np.abs(x[np.isfinite(x) & (x != 0)])
    # Weights are often scaled down, and would all round to zero.
    scaled = x * 2 / min(2, np.median(sizes)) if sizes.size else x
    if dtype.kind == "u":
        return np.asarray(np.round(scaled + 3).clip(0, _SMALL), dtype)
    return np.asarray(np.round(scaled).clip(-_SMALL, _SMALL), dtype)
