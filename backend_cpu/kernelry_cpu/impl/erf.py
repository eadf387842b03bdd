"""The error function, which NumPy lacks: a Taylor series around the nearest point of a grid."""

import math
from functools import cache
from typing import Any

import numpy as np

from kernelry_cpu.impl.backend import Array, implements, widened

_POINTS_PER_UNIT = 256
# From here on erf rounds to 1 in float64.
_END = 6
_DEGREES = {np.dtype(np.float32): 3, np.dtype(np.float64): 6}
# So that the temporaries stay in the cache.
_BLOCK = 1 << 14


@cache
def _series(dtype: np.dtype[Any]) -> list[Array]:
    """Each coefficient at every point, highest power first."""
    x = np.arange(_END * _POINTS_PER_UNIT + 1) / _POINTS_PER_UNIT
    terms = [np.array([math.erf(point) for point in x]), np.exp(-x * x) * 2 / math.sqrt(math.pi)]
    for n in range(2, _DEGREES[dtype] + 1):
        # From erf'' = -2 x erf'.
        terms.append(-2 * (x * terms[n - 1] + terms[n - 2] * (n - 2) / (n - 1)) / n)
    return [term.astype(dtype) for term in reversed(terms)]


@implements("Erf")
def erf(x: Array) -> Array:
    flat = widened(x).reshape(-1)
    highest, *lower = _series(flat.dtype)
    y = np.empty(flat.shape, x.dtype)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        size = np.minimum(np.abs(block), _END)
        nearest = np.rint(size * _POINTS_PER_UNIT)
        # A NaN becomes some index, which is clipped, and lives on in `offset`.
        index, offset = nearest.astype(np.intp), size - nearest / _POINTS_PER_UNIT
        total = highest.take(index, mode="clip")
        for coefficients in lower:
            total *= offset
            total += coefficients.take(index, mode="clip")
        y[start : start + _BLOCK] = np.copysign(total, block)
    return y.reshape(x.shape)
