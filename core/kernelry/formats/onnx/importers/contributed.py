"""The GELUs that ONNX Runtime's tools leave in published models."""

from functools import partial

from kernelry.engine.data.tensor import Tensor
from kernelry.formats.onnx.importers import activations
from kernelry.formats.onnx.registry import imports
from kernelry.ops.matmul import matmul

_microsoft = partial(imports, domain="com.microsoft")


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
