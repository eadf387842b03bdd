"""Levels and their products. float64 holds every sum exactly, and NumPy multiplies it fast."""

from typing import Any

import numpy as np

from kernelry_cpu.impl import products
from kernelry_cpu.impl.backend import Array, implements, widened


def _saturated(steps: Array, zero: Array, low: float = -np.inf, high: float = np.inf) -> Any:
    limits = np.iinfo(zero.dtype)
    low, high = np.clip([low, high], limits.min, limits.max).tolist()
    # fmax makes NaN the lowest level.
    return np.minimum(np.fmax(np.rint(widened(steps)) + zero, low), high).astype(zero.dtype)


@implements("Quantize", replaceable=True)
def quantize(x: Array, scale: Array, zero: Array) -> Any:
    return _saturated(np.asarray(x / scale), zero)


@implements("Dequantize", replaceable=True)
def dequantize(x: Array, scale: Array, zero: Array) -> Any:
    wide = widened(scale)
    return ((x.astype(wide.dtype) - zero.astype(wide.dtype)) * wide).astype(scale.dtype, copy=False)


def _centred(x: Array, zero: Any) -> Array:
    wide = x.astype(np.float64)
    wide -= zero
    return wide


def _finished(
    sums: Array,
    bias: Any = 0,
    multiplier: Array | None = None,
    y_zero: Any = None,
    **bounds: int,
) -> Any:
    whole = (sums.astype(np.int64) + bias).astype(np.int32)
    if multiplier is None:
        return whole
    return _saturated(whole.astype(np.float32) * multiplier, y_zero, **bounds)


@implements("IntegerMatMul", "QuantizedMatMul", replaceable=True)
def matmul(
    a: Array,
    b: Array,
    transpose_a: bool,
    transpose_b: bool,
    a_zero: Any = 0,
    b_zero: Any = 0,
    **rest: Any,
) -> Any:
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    return _finished(_centred(a, a_zero) @ _centred(b, b_zero), **rest)


def _geometry(rest: dict[str, Any]) -> dict[str, Any]:
    return {name: rest.pop(name) for name in ("strides", "padding", "dilations")}


@implements("QuantizedConv2D", replaceable=True)
def conv2d(
    x: Array, filter: Array, groups: int, x_zero: Any = 0, filter_zero: Any = 0, **rest: Any
) -> Any:
    x, filter = _centred(x, x_zero), _centred(filter, filter_zero)
    return _finished(products.conv2d(x, filter, groups, **_geometry(rest)), **rest)


@implements("QuantizedDepthwiseConv2D", replaceable=True)
def depthwise_conv2d(
    x: Array, filter: Array, x_zero: Any = 0, filter_zero: Array | None = None, **rest: Any
) -> Any:
    filter = _centred(filter, 0 if filter_zero is None else filter_zero.reshape(filter.shape[2:]))
    sums = products.depthwise_conv2d(_centred(x, x_zero), filter, **_geometry(rest))
    return _finished(sums, **rest)


@implements("MatMulNBits", replaceable=True)
def block_matmul(
    a: Array,
    b: Array,
    scales: Array,
    bits: int,
    block_size: int,
    rounds_a: bool,
    zeros: Array | None = None,
    bias: Any = 0,
) -> Any:
    levels = np.stack([b & 15, b >> 4], axis=-1) if bits == 4 else b
    weights = levels.reshape(*scales.shape, block_size).astype(widened(a).dtype)
    weights -= 2 ** (bits - 1) if zeros is None else zeros[..., None]
    weights *= scales[..., None]
    weights = weights.reshape(len(b), scales.shape[1] * block_size)[:, : a.shape[1]]
    return (widened(a) @ weights.T + bias).astype(a.dtype, copy=False)
