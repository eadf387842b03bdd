"""ONNX Runtime's operators on levels, other than products. Each is a float operator between a
Dequantize and a Quantize, which plans fuse into one pass from bytes to bytes."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers import layers, pooling
from kernelry.formats.onnx.importers.contributed_attention import attend_to_projection
from kernelry.formats.onnx.importers.contributed_norms import embed_layer_normalization
from kernelry.formats.onnx.importers.integer_products import matmul_integer_to_float
from kernelry.formats.onnx.importers.operands import Ints
from kernelry.formats.onnx.importers.quantization import dequantize, given_or_zero, quantize
from kernelry.formats.onnx.importers.recurrent import LAYOUTS, lstm, recur
from kernelry.formats.onnx.importers.windows import AUTO_PAD, channels_last_form
from kernelry.formats.onnx.registry import imports_microsoft
from kernelry.ops import activations, reduction
from kernelry.ops.arrangement import matrix_transpose
from kernelry.ops.elementwise import where
from kernelry.ops.manipulation import concat, reshape
from kernelry.ops.quantized import levels

_LAYOUT = {"channels_last": (0, 1)}
_Given = Tensor | None

imports_microsoft("QuantizeLinear")(quantize)
imports_microsoft("DequantizeLinear")(dequantize)


def _requantized(y: Tensor, scale: _Given, zero: _Given, like: Tensor) -> Tensor:
    if scale is None:
        raise ModelError("it lacks the scale of its result.")
    return quantize(y, scale, given_or_zero(zero, like))


def _unary(
    function: Callable[..., Tensor],
    x: Tensor,
    x_scale: Tensor,
    x_zero: _Given = None,
    y_scale: _Given = None,
    y_zero: _Given = None,
    **attrs: Any,
) -> Tensor:
    return _requantized(function(dequantize(x, x_scale, x_zero), **attrs), y_scale, y_zero, x)


def _binary(
    function: Callable[..., Tensor],
    a: Tensor,
    a_scale: Tensor,
    a_zero: _Given = None,
    b: _Given = None,
    b_scale: _Given = None,
    b_zero: _Given = None,
    y_scale: _Given = None,
    y_zero: _Given = None,
) -> Tensor:
    if b is None or b_scale is None:
        raise ModelError("it lacks its second operand, or the scale of that.")
    y = function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return _requantized(y, y_scale, y_zero, a)


def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return activations.leaky_relu(x, alpha)


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    return (layers.along_axis if opset >= 13 else layers.from_axis_on)(
        layers.softmax_along, x, axis=axis
    )


def _mean(x: Tensor, *, axes: Ints, keepdims: int = 1) -> Tensor:
    return reduction.mean(x, axis=tuple(axes) or None, keepdims=bool(keepdims))


def _global_mean(x: Tensor, *, channels_last: int = 0) -> Tensor:
    return _mean(x, axes=range(2 - channels_last, x.ndim - channels_last))


def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "pads": pads, "strides": strides}
    pool = partial(pooling.average_pool, count_include_pad=count_include_pad, ceil_mode=ceil_mode)
    return channels_last_form(channels_last, partial(pool, **window), x)


def _sigmoid(x: Tensor) -> Tensor:
    return activations.sigmoid(x)


for _name, _function in {"Add": operator.add, "Mul": operator.mul}.items():
    imports_microsoft(f"QLinear{_name}")(partial(_binary, _function))
_UNARY: dict[str, tuple[Callable[..., Tensor], dict[str, Any]]] = {
    "AveragePool": (_average_pool, AUTO_PAD | _LAYOUT),
    "GlobalAveragePool": (_global_mean, _LAYOUT),
    "LeakyRelu": (_leaky_relu, {}),
    "ReduceMean": (_mean, {}),
    "Sigmoid": (_sigmoid, {}),
    "Softmax": (_softmax, {}),
}
for _name, (_function, _only) in _UNARY.items():
    imports_microsoft(f"QLinear{_name}", like=_function, only=_only)(partial(_unary, _function))


@imports_microsoft("QLinearConcat")
def quantized_concat(y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if not triples or len(triples) % 3:
        raise ModelError("after the result's scale and zero point, it needs three for each part.")
    parts = (dequantize(*triples[i : i + 3]) for i in range(0, len(triples), 3))
    return concat([quantize(part, y_scale, y_zero) for part in parts], axis=axis)


@imports_microsoft("QLinearWhere")
def quantized_where(condition: Tensor, a: Tensor, a_scale: Tensor, *rest: Tensor) -> Tensor:
    return _binary(partial(where, condition), a, a_scale, *rest)


@imports_microsoft("NhwcMaxPool", like=pooling.window_of, only=AUTO_PAD)
def channels_last_max_pool(x: Tensor, **attrs: Any) -> Tensor:
    return channels_last_form(1, lambda x: pooling.maximum_pool(x, output_count=1, **attrs)[0], x)


@imports_microsoft(
    "QAttention",
    only={"unidirectional": (0, 1), "do_rotary": (0,), "past_present_share_buffer": (0,)},
    max_outputs=2,
)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: _Given = None,
    x_zero: _Given = None,
    weight_zero: _Given = None,
    past: _Given = None,
    *,
    output_count: int,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    y = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    attrs = {
        "mask_filter_value": mask_filter_value,
        "scale": scale,
        "unidirectional": unidirectional,
    }
    return attend_to_projection(y, (), num_heads, mask, past, None, attrs, output_count)


@imports_microsoft("QEmbedLayerNormalization", max_outputs=2)
def quantized_embedding(
    ids: Tensor, segment_ids: _Given = None, *rest: _Given, epsilon: float = 1e-12
) -> list[Tensor]:
    """Three tables and the norm's two parameters; a mask; their five scales and zero points."""
    if len(rest) != 16:
        raise ModelError(f"it has {len(rest) + 2} inputs, but needs 18.")
    floats = (
        None if x is None or scale is None else dequantize(x, scale, zero)
        for x, scale, zero in zip(rest[:5], rest[6:11], rest[11:], strict=True)
    )
    operands: Any = (ids, segment_ids, *floats, rest[5])
    return embed_layer_normalization(*operands, epsilon=epsilon)[:2]


@imports_microsoft("DynamicQuantizeLSTM", like=recur, only=LAYOUTS, max_outputs=3)
def quantized_lstm(
    x: Tensor, w: Tensor, r: Tensor, *rest: _Given, input_forget: int = 0, **attrs: Any
) -> list[Tensor]:
    """In floats, which is more exact than rounding the state at each step."""
    if len(rest) != 9 or any(each is None for each in rest[5:]):
        raise ModelError(
            "it needs 12 inputs, which end with the scales and zero points of W and R."
        )

    def weights(levels_given: Tensor, *parameters: Any) -> Tensor:
        shaped = (reshape(each, (len(levels_given), 1, -1)) for each in parameters)
        return matrix_transpose(levels.dequantize(levels_given, *shaped))

    w, r = weights(w, *rest[5:7]), weights(r, *rest[7:])
    return lstm(x, w, r, *rest[:5], input_forget=input_forget, **attrs)
