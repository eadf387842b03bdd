"""Activations."""

import math

import numpy as np

from kernelry.engine.tensor import Tensor
from kernelry.formats.onnx.importers.operands import wide
from kernelry.formats.onnx.registry import imports
from kernelry.graph.tracing import constant_storage
from kernelry.ops import activations
from kernelry.ops.creation import astype
from kernelry.ops.elementwise import abs, clip, exp, expm1, log1p, tanh, where

_FLOAT32_MAX = float(np.finfo(np.float32).max)

imports("Relu")(activations.relu)
imports("Sigmoid")(activations.sigmoid)
imports("Tanh")(tanh)


@imports("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return activations.prelu(x, slope) if x.dtype.kind == "f" else where(x < 0, x * slope, x)


@imports("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return activations.leaky_relu(x, alpha)


@imports("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.elu(x) if alpha == 1 else where(x < 0, expm1(x) * alpha, x)


@imports("Selu", since=6)
def selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@imports("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, expm1(x / alpha) * alpha, x)


@imports("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x > alpha, x, 0)


@imports("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(x * alpha + beta, 0, 1)


@imports("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@imports("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * activations.sigmoid(x if alpha == 1 else x * alpha)


@imports("Softplus")
def softplus(x: Tensor) -> Tensor:
    return activations.relu(x) + log1p(exp(-abs(x)))  # so that exp cannot overflow


@imports("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (abs(x) + 1)


@imports("Mish")
def mish(x: Tensor) -> Tensor:
    return x * tanh(softplus(x))


@imports("Gelu", only={"approximate": ("none", "tanh")})
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    y = wide(x)
    if approximate == "none":
        return astype(activations.gelu(y), x.dtype)
    # (1 + tanh(z)) / 2 is sigmoid(2 z), which keeps its digits for negative z.
    doubled = y * (y * y * 0.044715 + 1) * math.sqrt(8 / math.pi)
    return astype(y * activations.sigmoid(doubled), x.dtype)


@imports("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return astype(where(x < -lambd, x + bias, where(x > lambd, x - bias, 0)), x.dtype)


@imports("Clip")
def clip_by_attributes(
    x: Tensor, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX
) -> Tensor:
    return clip(x, min, max)


@imports("Clip", since=11)
def clip_by_inputs(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    def bound(given: Tensor | None) -> Tensor | float | None:
        if given is None or x.dtype.kind != "f" or constant_storage(given) is None:
            return given
        return float(given)

    return clip(x, bound(min), bound(max))
