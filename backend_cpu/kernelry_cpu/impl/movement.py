"""Kernels that move elements, or blend a few of them."""

import operator
from functools import reduce
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.impl.backend import Array, implements, widened

Ints = tuple[int, ...]
# A transpose of this many elements, which gathers from this many bytes apart, goes in strips.
_LARGE, _FAR_APART, _STRIP = 1 << 17, 1024, 16


@implements("Reshape")
def reshape(x: Array, shape: Ints) -> Array:
    return x.reshape(shape)


@implements("Transpose")
def transpose(x: Array, perm: Ints) -> Array:
    moved = x.transpose(perm)
    if x.size < _LARGE or moved.strides[-1] < _FAR_APART:
        return moved
    # NumPy reads a whole line of the result before it returns to any cache line of the source.
    y: Array = np.empty(moved.shape, x.dtype)
    for start in range(0, y.shape[-1], _STRIP):
        y[..., start : start + _STRIP] = moved[..., start : start + _STRIP]
    return y


@implements("BroadcastTo")
def broadcast_to(x: Array, shape: Ints) -> Array:
    return np.broadcast_to(x, shape)


@implements("Concat")
def concat(tensors: list[Array], axis: int) -> Array:
    return np.concatenate(tensors, axis)


@implements("PadV2")
def pad(x: Array, paddings: tuple[tuple[int, int], ...], constant_value: Any) -> Array:
    sides = list(zip(x.shape, paddings, strict=True))
    y = np.full([n + before + after for n, (before, after) in sides], constant_value, x.dtype)
    y[tuple(slice(before, before + n) for n, (before, _) in sides)] = x
    return y


@implements("Slice")
def strided_slice(x: Array, begin: Ints, size: Ints, strides: Ints) -> Array:
    from_begin = x[tuple(slice(b, None, s) for b, s in zip(begin, strides, strict=True))]
    # A view would keep all of x alive.
    return np.array(from_begin[tuple(slice(count) for count in size)], order="C")


def check_indices(indices: Array, shape: Ints, axis: int, op: str = "GatherV2") -> None:
    length = shape[axis]
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not -length <= int(index) < length:
            raise kr.IndexingError(
                f"{op}: index {index} is out of range for axis {axis} of x {shape}. "
                f"Use {-length} to {length - 1}."
            )


@implements("GatherV2")
def gather(x: Array, indices: Array, axis: int) -> Any:
    check_indices(indices, x.shape, axis)
    return np.take(x, indices.astype(np.intp, copy=False), axis)


@implements("Resample")
def resample(x: Array, indices: Array, weights: Array, axis: int) -> Array:
    check_indices(indices, x.shape, axis, "Resample")
    factors = widened(weights).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
    taps = zip(indices.astype(np.intp, copy=False), factors, strict=True)
    total: Array = reduce(operator.iadd, (np.take(x, at, axis) * factor for at, factor in taps))
    return total.astype(x.dtype, copy=False)


@implements("Scatter")
def scatter(x: Array, indices: Array, updates: Array, axis: int, add: bool) -> Array:
    check_indices(indices, x.shape, axis, "Scatter")
    where: Any = (*[slice(None)] * axis, indices.astype(np.intp, copy=False))
    if add:
        # Updates are added one by one, so a narrow sum would drift where an index repeats.
        wide = np.result_type(x.dtype, np.float64) if x.dtype.kind in "fc" else x.dtype
        y = np.array(x, wide)
        np.add.at(y, where, updates.astype(wide, copy=False))
    else:
        y = np.array(x)
        y[where] = updates
    return y.astype(x.dtype, copy=False)
