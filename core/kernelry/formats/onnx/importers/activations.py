"""Activations."""

from collections.abc import Callable

import numpy as np

from kernelry.engine.data.tensor import Tensor
from kernelry.formats.activations import scaled_elu, softsign
from kernelry.formats.onnx.importers.operands import wide
from kernelry.formats.onnx.registry import imports
from kernelry.graph.tracing import constant_storage
from kernelry.ops import activations
from kernelry.ops.creation import astype
from kernelry.ops.elementwise import clip, expm1, tanh, where
from kernelry.ops.gating import where_greater
from kernelry.ops.layers import gelu as layers

_FLOAT32_MAX = float(np.finfo(np.float32).max)

imports("Relu")(activations.relu)
imports("Sigmoid")(activations.sigmoid)
imports("Tanh")(tanh)
imports("Softplus")(activations.softplus)
imports("Softsign")(softsign)


@imports("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return activations.prelu(x, slope) if x.dtype.kind == "f" else where(x < 0, x * slope, x)


@imports("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return activations.leaky_relu(x, alpha)


@imports("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return scaled_elu(x, alpha)


@imports("Selu", since=6)
def selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return scaled_elu(x, alpha, gamma)


@imports("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    below = where_greater(x, 0, 0, x)  # or expm1 could overflow, and make the gradient NaN
    return activations.relu(x) + expm1(below / alpha) * alpha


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
    return activations.silu(x) if alpha == 1 else x * activations.sigmoid(x * alpha)


@imports("Mish")
def mish(x: Tensor) -> Tensor:
    """The gate is flat from 40 on, and at infinity its gradient would be NaN."""
    return x * tanh(activations.softplus(clip(x, max=40)))


@imports("Gelu", only={"approximate": ("none", "tanh")})
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return layers.gelu(x, approximate == "tanh")


@imports("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    y = x if x.dtype.kind == "f" else wide(x)
    return astype(where(y < -lambd, y + bias, where(y > lambd, y - bias, 0)), x.dtype)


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


def _affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def _scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return tanh(x * beta) * alpha


def _parametric_softplus(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return activations.softplus(x * beta) * alpha


# Those that a recurrent layer or a fused product may name. Their keywords are their parameters.
BY_NAME: dict[str, Callable[..., Tensor]] = {
    "Affine": _affine,
    "Celu": celu,
    "Elu": elu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": hard_swish,
    "LeakyRelu": leaky_relu,
    "ParametricSoftplus": _parametric_softplus,
    "Relu": activations.relu,
    "ScaledTanh": _scaled_tanh,
    "Selu": selu,
    "Sigmoid": activations.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": softsign,
    "Tanh": tanh,
    "ThresholdedRelu": thresholded_relu,
}
