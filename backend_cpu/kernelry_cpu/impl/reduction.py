"""Reductions."""

import math
from collections.abc import Callable
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import numpy as np

from kernelry_cpu.impl.backend import Array, implements, widened

Axes = tuple[int, ...]
_SHORT_SUM, _LONG_SUM = 128, 1024
_LONG_ROW = 512


def total(x: Array, axes: Axes, keep_dims: bool) -> Any:
    """The sum, possibly in a wider dtype than x's."""
    x = widened(x)
    # NumPy sums pairwise along trailing axes only; along others, float32 errors pile up.
    leading = [axis for i, axis in enumerate(axes) if axis != x.ndim - len(axes) + i]
    if x.dtype.kind not in "fc" or math.prod(x.shape[axis] for axis in leading) <= _LONG_SUM:
        return x.sum(axes, keepdims=keep_dims)
    if trailing := axes[len(leading) :]:
        x = x.sum(trailing, keepdims=True)
    for _, neighbours in groupby(enumerate(leading), lambda pair: pair[1] - pair[0]):
        run = [axis for _, axis in neighbours]
        before, after = x.shape[: run[0]], x.shape[run[-1] + 1 :]
        rows = x.reshape(math.prod(before), math.prod(x.shape[i] for i in run), math.prod(after))
        x = _sum_of_rows(rows).reshape(*before, *[1] * len(run), *after)
    return x if keep_dims else x.squeeze(axes)


def _sum_of_rows(x: Array) -> Any:
    """Over the middle of three axes: short sums in x's dtype, and their sum in double precision."""
    outer, count, inner = x.shape
    wide, sums = np.result_type(x.dtype, np.float64), count // _SHORT_SUM
    most = x[:, : sums * _SHORT_SUM]
    # NumPy's inner loop must be long, and what it adds to should stay in the cache.
    if inner < _LONG_ROW:
        short = most.reshape(outer, _SHORT_SUM, sums * inner).sum(1)
    else:
        short = most.reshape(outer, sums, _SHORT_SUM, inner).sum(2)
    rest = x[:, sums * _SHORT_SUM :].sum(1)
    return short.reshape(outer, sums, inner).sum(1, wide) + rest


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
    # NumPy would copy a read-only array first, though it only reads it.
    interface = x.__array_interface__ | {"data": (x.ctypes.data, False)}
    rows = np.asarray(SimpleNamespace(__array_interface__=interface)).transpose((*kept, *axes))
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
