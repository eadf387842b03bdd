"""Reductions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelry_cpu.impl.backend import Array, implements, widened

Axes = tuple[int, ...]
_LONG_SUM = 1024


def total(x: Array, axes: Axes, keep_dims: bool) -> Any:
    """The sum, possibly in a wider dtype than x's."""
    # NumPy sums pairwise along trailing axes only; along others, float32 errors pile up.
    leading = [axis for i, axis in enumerate(axes) if axis != x.ndim - len(axes) + i]
    if x.dtype.kind in "fc" and math.prod(x.shape[axis] for axis in leading) > _LONG_SUM:
        return x.sum(axes, np.result_type(x.dtype, np.float64), keepdims=keep_dims)
    return widened(x).sum(axes, keepdims=keep_dims)


@implements("Sum")
def sum(x: Array, axes: Axes, keep_dims: bool) -> Any:
    return total(x, axes, keep_dims).astype(x.dtype, copy=False)


@implements("Mean")
def mean(x: Array, axes: Axes, keep_dims: bool) -> Any:
    count = math.prod(x.shape[axis] for axis in axes)
    return (total(x, axes, keep_dims) / count).astype(x.dtype, copy=False)


@implements("Prod")
def prod(x: Array, axes: Axes, keep_dims: bool) -> Any:
    return x.prod(axes, x.dtype, keepdims=keep_dims)


@implements("Cumsum")
def cumsum(x: Array, axis: int) -> Array:
    wide = widened(x)
    return wide.cumsum(axis, wide.dtype).astype(x.dtype, copy=False)


@implements("Cumprod")
def cumprod(x: Array, axis: int) -> Array:
    return x.cumprod(axis, x.dtype)


@implements("All")
def all(x: Array, axes: Axes, keep_dims: bool) -> Any:
    return x.all(axes, keepdims=keep_dims)


@implements("Any")
def any(x: Array, axes: Axes, keep_dims: bool) -> Any:
    return x.any(axes, keepdims=keep_dims)


def _position(find: Callable[..., Any], x: Array, axes: Axes, keep_dims: bool) -> Any:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    rows = x.transpose(*kept, *axes) if x.ndim else x
    y = np.asarray(find(rows.reshape(*rows.shape[: len(kept)], count), axis=-1), np.int64)
    return np.expand_dims(y, axes) if keep_dims else y


implements("ArgMax")(partial(_position, np.argmax))
implements("ArgMin")(partial(_position, np.argmin))


@implements("Max")
def max(x: Array, axes: Axes, keep_dims: bool) -> Any:
    return x.max(axes, keepdims=keep_dims)


@implements("Min")
def min(x: Array, axes: Axes, keep_dims: bool) -> Any:
    return x.min(axes, keepdims=keep_dims)
