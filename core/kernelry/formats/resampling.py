"""Resampling along one axis, which every format's image resizing comes down to."""

import operator
from functools import reduce

import numpy as np

from kernelry.engine.dtypes import Array
from kernelry.engine.tensor import Tensor
from kernelry.ops.indexing import take


def resample_axis(x: Tensor, axis: int, indices: Array, weights: Array | None = None) -> Tensor:
    """Output j along `axis` is the sum over taps t of `weights[t, j] * x[indices[t, j]]`.

    Without `weights` there is one tap, and `x` may have any dtype. With them it must be a float.
    """
    axis %= x.ndim
    taps = np.asarray(indices, np.int64)
    if weights is None:
        (only,) = taps
        return x if np.array_equal(only, np.arange(x.shape[axis])) else take(x, only, axis=axis)
    factors = np.asarray(weights, x.dtype)
    used = factors.any(axis=1)
    if used.sum() == 1 and (factors[used] == 1).all():
        return resample_axis(x, axis, taps[used])
    trailing = (1,) * (x.ndim - axis - 1)
    terms = (
        take(x, taps[tap], axis=axis) * factors[tap].reshape(-1, *trailing)
        for tap in (np.flatnonzero(used) if used.any() else [0])
    )
    total: Tensor = reduce(operator.add, terms)
    return total
