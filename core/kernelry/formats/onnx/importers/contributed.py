"""The GELUs and the quantized operators that ONNX Runtime's tools leave in published models."""

from functools import partial

from kernelry.engine.data.tensor import Tensor
from kernelry.formats.onnx.importers import activations, quantization
from kernelry.formats.onnx.registry import imports
from kernelry.ops.creation import astype
from kernelry.ops.matmul import matmul

_microsoft = partial(imports, domain="com.microsoft")

_microsoft("QuantizeLinear")(quantization.quantize)
_microsoft("DequantizeLinear")(quantization.dequantize)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@_microsoft("Gelu")
@_microsoft("BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(_biased(x, bias))


@_microsoft("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(_biased(x, bias), approximate="tanh")


@_microsoft("GemmFastGelu")
def product_and_fast_gelu(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(matmul(x, weights), bias)


@_microsoft("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)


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
