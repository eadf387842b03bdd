"""Reductions."""

import builtins
import math
from collections.abc import Callable
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.impl.backend import Array, Function, widened

Axes = tuple[int, ...]
_LONG_SUM = 1024
_LONG_RUN = 256
_WIDE_ROW = 16384


def _kernel(name: str) -> Callable[[Function], Function]:
    """As `implements`, but with x by position, which spares most of a call's overhead."""

    def register(function: Function) -> Function:
        kr.register_kernel(name, "reference")(kr.ArrayKernel(function))
        return function

    return register


def total(x: Array, axes: Axes, keep_dims: bool) -> Any:
    """The sum; float32 for float16."""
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
    """Over the middle of three axes, with no long run of additions to one total."""
    outer, count, inner = x.shape
    abreast = builtins.min(_WIDE_ROW // (inner or 1), count // 64)
    if abreast > 1:  # rows side by side make NumPy's inner loop long
        most = count - count % abreast
        y = _sum_of_rows(x[:, :most].reshape(outer, most // abreast, abreast * inner))
        y = _sum_of_rows(y.reshape(outer, abreast, inner))
        return y if most == count else y + _sum_of_rows(x[:, most:])
    if count > _LONG_RUN:
        return _sum_of_rows(x[:, : count // 2]) + _sum_of_rows(x[:, count // 2 :])
    return x.sum(1)


@_kernel("Sum")
def sum(x: Array, axes: Axes, keep_dims: bool) -> Any:
    return np.asarray(total(x, axes, keep_dims)).astype(x.dtype, copy=False)


@_kernel("Mean")
def mean(x: Array, axes: Axes, keep_dims: bool) -> Any:
    count = math.prod(x.shape[axis] for axis in axes)
    return np.asarray(total(x, axes, keep_dims) / count, x.dtype)


@_kernel("Prod")
def prod(x: Array, axes: Axes, keep_dims: bool) -> Any:
    return x.prod(axes, x.dtype, keepdims=keep_dims)


@_kernel("Cumsum")
def cumsum(x: Array, axis: int) -> Array:
    wide = widened(x)
    return wide.cumsum(axis, wide.dtype).astype(x.dtype, copy=False)


@_kernel("Cumprod")
def cumprod(x: Array, axis: int) -> Array:
    return x.cumprod(axis, x.dtype)


@_kernel("All")
def all(x: Array, axes: Axes, keep_dims: bool) -> Any:
    return x.all(axes, keepdims=keep_dims)


@_kernel("Any")
def any(x: Array, axes: Axes, keep_dims: bool) -> Any:
    return x.any(axes, keepdims=keep_dims)


def _position(find: Callable[..., Any], x: Array, axes: Axes, keep_dims: bool) -> Any:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    # NumPy would copy a read-only array first, though it only reads it.
    interface = dict(x.__array_interface__)
    interface["data"] = interface["data"][0], False
    rows = np.asarray(SimpleNamespace(__array_interface__=interface)).transpose((*kept, *axes))
    y = np.asarray(find(rows.reshape(*rows.shape[: len(kept)], count), axis=-1), np.int64)
    return np.expand_dims(y, axes) if keep_dims else y


_kernel("ArgMax")(partial(_position, np.argmax))
_kernel("ArgMin")(partial(_position, np.argmin))


@_kernel("Max")
def max(x: Array, axes: Axes, keep_dims: bool) -> Any:
    return np.asarray(x.max(axes, keepdims=keep_dims))


@_kernel("Min")
def min(x: Array, axes: Axes, keep_dims: bool) -> Any:
    return np.asarray(x.min(axes, keepdims=keep_dims))
