"""The GELUs that ONNX Runtime's tools leave in published models."""

from kernelry.engine.data.tensor import Tensor
from kernelry.formats.onnx.importers import activations
from kernelry.formats.onnx.registry import imports_microsoft
from kernelry.ops.matmul import matmul


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@imports_microsoft("Gelu")
@imports_microsoft("BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(_biased(x, bias))


@imports_microsoft("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(_biased(x, bias), approximate="tanh")


@imports_microsoft("GemmFastGelu")
def product_and_fast_gelu(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(matmul(x, weights), bias)


@imports_microsoft("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)
