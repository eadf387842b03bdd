"""Resampling along one axis, which every format's image resizing comes down to."""

import operator
from functools import reduce

import numpy as np

from kernelry.engine.dtypes import Array
from kernelry.engine.tensor import Tensor
from kernelry.formats.limits import count_steps
from kernelry.ops.creation import asarray
from kernelry.ops.indexing import take
from kernelry.ops.resampling import resample

# Antialiasing takes more, by the scale. In parts, a few kernels serve every scale.
_MOST_TAPS = 4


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
    if used.any():
        taps, factors = taps[used], factors[used]
    count_steps(len(taps) // _MOST_TAPS)
    terms = (
        resample(x, asarray(taps[t : t + _MOST_TAPS]), asarray(factors[t : t + _MOST_TAPS]), axis)
        for t in range(0, len(taps), _MOST_TAPS)
    )
    total: Tensor = reduce(operator.add, terms)
    return total
