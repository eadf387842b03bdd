"""Activations that have no kernel, spelt so that the gradient is right as well as the value.

No spelling computes a branch that it then drops: that branch may overflow, and its gradient of 0
times an infinite slope is NaN.
"""

from kernelry.engine.data.tensor import Tensor
from kernelry.ops.activations import elu, leaky_relu
from kernelry.ops.elementwise import abs


def softsign(x: Tensor) -> Tensor:
    return x / (abs(x) + 1)


def scaled_elu(x: Tensor, alpha: float, gamma: float = 1.0) -> Tensor:
    """`gamma * x` above 0, else `gamma * alpha * expm1(x)`, whose slope it has at 0. Also SELU."""
    y = elu(x) if alpha == 1 else leaky_relu(elu(x), alpha)
    return y if gamma == 1 else y * gamma
