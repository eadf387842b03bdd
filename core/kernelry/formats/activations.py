"""Activations that have no kernel, spelt so that the gradient is right as well as the value.

No spelling computes a branch that it then drops: that branch may overflow, and its gradient of 0
times an infinite slope is NaN.
"""

from kernelry.engine.data.tensor import Tensor
from kernelry.ops.activations import elu, leaky_relu, relu
from kernelry.ops.elementwise import abs, exp, log1p


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, in which exp cannot overflow."""
    # |x| with the negative side's slope at 0, as relu has. That of abs would make the total 0.
    return relu(x) + log1p(exp(-leaky_relu(x, -1.0)))


def softsign(x: Tensor) -> Tensor:
    return x / (abs(x) + 1)


def scaled_elu(x: Tensor, alpha: float, gamma: float = 1.0) -> Tensor:
    """`gamma * x` above 0, else `gamma * alpha * expm1(x)`, whose slope it has at 0. Also SELU."""
    y = elu(x) if alpha == 1 else leaky_relu(elu(x), alpha)
    return y if gamma == 1 else y * gamma
