"""Fused operators that ONNX Runtime's optimizer and quantizer leave in published models."""

from functools import partial
from typing import Any

from kernelry.engine.data.tensor import Tensor
from kernelry.formats.onnx.importers import activations, normalization, quantization
from kernelry.formats.onnx.registry import imports
from kernelry.ops.creation import astype
from kernelry.ops.layers.norms import layer_norm

_microsoft = partial(imports, domain="com.microsoft")

_microsoft("QuantizeLinear")(quantization.quantize)
_microsoft("DequantizeLinear")(quantization.dequantize)
imports("SimplifiedLayerNormalization", only={"stash_type": (1,)})(normalization.rms_normalization)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@_microsoft("Gelu")
@_microsoft("BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(_biased(x, bias))


@_microsoft("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(_biased(x, bias), approximate="tanh")


@_microsoft("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)


@_microsoft("SkipLayerNormalization", max_outputs=4)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Any]:
    """The two outputs in the middle serve training."""
    total = _biased(x, bias) + skip
    return [layer_norm(total, scale, offset, epsilon=epsilon), None, None, total]


@_microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = quantization.matmul_integer_as_floats(a, b, a_zero, b_zero)
    return astype(_biased(sums * (a_scale * b_scale), bias), a_scale.dtype)


@_microsoft("DynamicQuantizeMatMul")
def dynamically_quantized_matmul(
    x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantization.quantize_dynamically(x)
    return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)
