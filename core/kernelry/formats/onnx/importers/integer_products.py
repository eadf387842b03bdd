"""Products of levels: to int32 sums, to floats, or to levels again."""

from functools import partial
from typing import Any

from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import float32, float64, int32
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.convolution import conv, conv_axes, filter_of
from kernelry.formats.onnx.importers.operands import per_channel
from kernelry.formats.onnx.importers.quantization import quantize_dynamically
from kernelry.formats.onnx.importers.windows import (
    AUTO_PAD,
    channels_last_form,
    from_nhwc,
    geometry_of,
    to_nhwc,
)
from kernelry.formats.onnx.registry import imports, imports_microsoft
from kernelry.ops import reduction
from kernelry.ops.arrangement import matrix_transpose
from kernelry.ops.manipulation import broadcast_to, reshape, result_as
from kernelry.ops.matmul import as_batches
from kernelry.ops.promotion import cast
from kernelry.ops.quantized.integer_matmul import TRANSPOSES
from kernelry.ops.quantized.levels import saturated
from kernelry.ops.quantized.products import CONV, DEPTHWISE, MATMUL


def _scalar(name: str, x: Tensor | None) -> Tensor | None:
    if x is not None and x.size != 1:
        raise ModelError(f"{name} is {x.shape}, but must be one number.")
    return x if x is None else reshape(x, ())


def _vector(name: str, x: Tensor | None, channels: Length) -> Tensor | None:
    if x is not None and x.size != 1 and (x.size, *x.shape[-1:]) != (channels, channels):
        raise ModelError(f"{name} is {x.shape}, but must be one number or {channels}.")
    return x if x is None else broadcast_to(reshape(x, (x.size,)), (channels,))


def _by_row(x: Tensor) -> Tensor:
    return reshape(x, (-1, 1) if x.size > 1 else ()) if x.ndim == 1 else x


def _is_usual(of_rows: list[Tensor | None], of_columns: list[Tensor | None]) -> bool:
    """Whether the kernel takes these parameters: one for all rows, and one for each column."""
    by_column = all(x is None or x.ndim <= 1 or x.size == 1 for x in of_columns)
    return by_column and all(x is None or x.size == 1 for x in of_rows)


def _matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None, **rest: Tensor | None
) -> Tensor:
    inputs, shape = as_batches(MATMUL.name, a, b, TRANSPOSES)
    y_zero, columns = rest.pop("y_zero", None), inputs["b"].shape[2]
    vectors = {name: _vector(name, x, columns) for name, x in {"b_zero": b_zero, **rest}.items()}
    scalars = {"a_zero": _scalar("a_zero", a_zero), "y_zero": _scalar("y_zero", y_zero)}
    return result_as(MATMUL({**inputs, **vectors, **scalars}, {}), shape)


@imports("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    if _is_usual([a_zero], [b_zero]):
        return _matmul(a, b, a_zero, b_zero)
    y, left, right = _matmul(a, b, None, None), cast(a, int32), cast(b, int32)
    if b_zero is not None:
        right = right - cast(b_zero, int32)
        y = y - cast(b_zero, int32) * reduction.sum(left, axis=-1, dtype=int32, keepdims=True)
    if a_zero is not None:
        columns = reduction.sum(right, axis=-2, dtype=int32, keepdims=True)
        y = y - cast(_by_row(a_zero), int32) * columns
    return y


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
    factor = cast(_by_row(a_scale), float32) * cast(b_scale, float32) / _by_row(y_scale)
    if _is_usual([a_scale, a_zero, y_scale, y_zero], [b_scale, b_zero]):
        return _matmul(a, b, a_zero, b_zero, multiplier=factor, y_zero=y_zero)
    return saturated(cast(matmul_integer(a, b, a_zero, b_zero), float32) * factor, _by_row(y_zero))


@imports_microsoft("QGemm")
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if (y_scale is None) != (y_zero is None):
        raise ModelError("it has only one of y_scale and y_zero_point. Give both or neither.")
    a, b = (matrix_transpose(x) if flips else x for x, flips in ((a, transA), (b, transB)))
    factor = alpha * a_scale * b_scale if y_scale is None else alpha * a_scale * b_scale / y_scale
    if y_zero is not None and (c is None or c.size in (1, *c.shape[-1:])):
        return _matmul(a, b, a_zero, b_zero, bias=c, multiplier=factor, y_zero=y_zero)
    sums = _matmul(a, b, a_zero, b_zero)
    y = cast(sums if c is None else sums + c, float32) * factor
    return y if y_zero is None else saturated(y, y_zero)


@imports_microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    scale = cast(a_scale, float32) * cast(b_scale, float32)
    y = cast(matmul_integer(a, b, a_zero, b_zero), float32) * scale
    return cast(y if bias is None else y + bias, a_scale.dtype)


@imports_microsoft("DynamicQuantizeMatMul")
def dynamically_quantized_matmul(
    x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantize_dynamically(x)
    return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _convolve(x: Tensor, w: Tensor, given: dict[str, Tensor | None], **attrs: Any) -> Tensor:
    """`given` are the kernel's other inputs."""
    given = {
        name: _scalar(name, each) if name in ("x_zero", "y_zero") else _vector(name, each, len(w))
        for name, each in given.items()
    }
    group = attrs.pop("group", 1)
    axes = conv_axes(x, w, **attrs)
    if len(axes) > 2:
        return _convolve_volumes(x, w, given, group=group, **attrs)
    filter, is_depthwise = filter_of(w, group)
    geometry = {name: tuple(value) for name, value in geometry_of(axes).items()}
    inputs = {"x": to_nhwc(x), "filter": filter, **given}
    y = DEPTHWISE(inputs, geometry) if is_depthwise else CONV(inputs, {**geometry, "groups": group})
    return from_nhwc(y, x.ndim)


def _convolve_volumes(x: Tensor, w: Tensor, given: dict[str, Any], **attrs: Any) -> Tensor:
    """In float64, which is exact."""
    x, w = cast(x, float64), cast(w, float64)
    x = x if given["x_zero"] is None else x - given["x_zero"]
    w = w if given["filter_zero"] is None else w - per_channel(given["filter_zero"], w[None])
    sums = cast(conv(x, w, given.get("bias"), **attrs), int32)
    if "multiplier" not in given:
        return sums
    return saturated(cast(sums, float32) * per_channel(given["multiplier"], sums), given["y_zero"])


@imports("ConvInteger", like=conv, only=AUTO_PAD)
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attrs: Any
) -> Tensor:
    return _convolve(x, w, {"x_zero": x_zero, "filter_zero": w_zero}, **attrs)


@imports_microsoft("QLinearConv", like=conv, only={**AUTO_PAD, "channels_last": (0, 1)})
@imports("QLinearConv", like=conv, only={**AUTO_PAD, "channels_last": (0,)})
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
    *,
    channels_last: int = 0,
    **attrs: Any,
) -> Tensor:
    given = {"x_zero": x_zero, "filter_zero": w_zero, "bias": bias, "y_zero": y_zero}
    given["multiplier"] = x_scale * w_scale / y_scale
    return channels_last_form(channels_last, partial(_convolve, w=w, given=given, **attrs), x)
