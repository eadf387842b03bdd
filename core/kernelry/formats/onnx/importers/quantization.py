"""Linear quantization to integers of 8 bits or more."""

from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import DType, float32, float64, int32, uint8
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import count_steps
from kernelry.formats.onnx.importers.convolution import conv
from kernelry.formats.onnx.importers.operands import per_channel, wide
from kernelry.formats.onnx.importers.windows import AUTO_PAD
from kernelry.formats.onnx.registry import imports
from kernelry.formats.onnx.tensors import DTYPES
from kernelry.ops import reduction
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.creation import astype, zeros
from kernelry.ops.elementwise import clip, maximum, minimum, where
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import reshape
from kernelry.ops.matmul import matmul
from kernelry.ops.rounding import round

_TYPES = dict.fromkeys(("output_dtype", "precision"), (0, *DTYPES))
# float32 holds every partial sum of this many products of 9-bit integers exactly.
_EXACT_TERMS = 256


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole of `x`, for each index or for each block, against `x`."""
    if parameter.size == 1:
        return reshape(parameter, ()) if parameter.ndim else parameter
    axis = normalize_axis("quantization", axis, x.ndim)
    if block_size:
        return take(parameter, np.arange(x.shape[axis]) // block_size, axis=axis)
    if parameter.shape != (x.shape[axis],):
        raise ModelError(f"a parameter {parameter.shape} does not fit axis {axis} of {x.shape}.")
    return reshape(parameter, (-1, *[1] * (x.ndim - axis - 1)))


def _saturated(levels: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    y, limits = round(wide(levels)), np.iinfo(dtype)
    y = y if zero is None else y + astype(zero, y.dtype)
    return astype(clip(y, limits.min, limits.max), dtype)


def _centered(x: Tensor, zero: Tensor | None, dtype: DType = float32) -> Tensor:
    return astype(x, dtype) if zero is None else astype(x, dtype) - astype(zero, dtype)


@imports("QuantizeLinear", only=_TYPES)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # concerns the 8-bit floats only
) -> Tensor:
    dtype = DTYPES[output_dtype][0] if output_dtype else uint8 if zero is None else zero.dtype
    working = DTYPES[precision][0] if precision else scale.dtype
    levels = astype(x, working) / astype(_spread(scale, x, axis, block_size), working)
    return _saturated(levels, None if zero is None else _spread(zero, x, axis, block_size), dtype)


@imports("DequantizeLinear", only=_TYPES)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    levels = _centered(x, None if zero is None else _spread(zero, x, axis, block_size))
    y = levels * _spread(scale, x, axis, block_size)
    return astype(y, DTYPES[output_dtype][0] if output_dtype else scale.dtype)


@imports("DynamicQuantizeLinear", max_outputs=3)
def quantize_dynamically(x: Tensor) -> list[Tensor]:
    seen = x if x.size else zeros(1, dtype=x.dtype)
    low, high = minimum(reduction.min(seen), 0), maximum(reduction.max(seen), 0)
    scale = where(high == low, 1, (high - low) / 255)
    zero = _saturated(-low / scale, None, uint8)
    return [_saturated(x / scale, zero, uint8), scale, zero]


def _by_row(parameter: Tensor) -> Tensor:
    return (
        reshape(parameter, (-1, 1) if parameter.size > 1 else ())
        if parameter.ndim == 1
        else parameter
    )


def _factors(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> list[Tensor]:
    return [_centered(a, None if a_zero is None else _by_row(a_zero)), _centered(b, b_zero)]


def matmul_integer_as_floats(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """Exact while the partial sums stay below 2^24. Beyond that, each step rounds."""
    return matmul(*_factors(a, b, a_zero, b_zero))


@imports("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a, b = _factors(a, b, a_zero, b_zero)
    depth = a.shape[-1]
    if depth <= _EXACT_TERMS or depth != b.shape[max(b.ndim - 2, 0)]:
        return astype(matmul(a, b), int32)
    count_steps(depth // _EXACT_TERMS)
    runs = [slice(start, start + _EXACT_TERMS) for start in range(0, depth, _EXACT_TERMS)]
    first, *rest = (
        astype(matmul(a[..., run], b[..., run, :] if b.ndim > 1 else b[run]), int32) for run in runs
    )
    return sum(rest, first)


@imports("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    factor = wide(_by_row(a_scale)) * wide(b_scale) / wide(_by_row(y_scale))
    sums = astype(matmul_integer(a, b, a_zero, b_zero), float32)
    return _saturated(sums * factor, _by_row(y_zero), y_zero.dtype)


@imports("ConvInteger", like=conv, only=AUTO_PAD)
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attrs: Any
) -> Tensor:
    exact = float64  # float32 convolution may round, even where its result would fit
    w_zero = None if w_zero is None else _spread(w_zero, w, 0)
    return astype(conv(_centered(x, x_zero, exact), _centered(w, w_zero, exact), **attrs), int32)


@imports("QLinearConv", like=conv, only=AUTO_PAD)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **attrs: Any,
) -> Tensor:
    sums = conv_integer(x, w, x_zero, w_zero, **attrs)
    sums = sums if bias is None else sums + per_channel(bias, sums)
    factor = x_scale * _spread(w_scale, sums, 1) / y_scale
    return _saturated(astype(sums, float32) * factor, y_zero, y_zero.dtype)
