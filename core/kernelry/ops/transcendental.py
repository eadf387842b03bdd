"""The trigonometric and hyperbolic functions, and the rarer logarithms."""

import math
from functools import partial

from kernelry.engine.data.dtypes import FLOATING, INEXACT
from kernelry.engine.data.tensor import Tensor
from kernelry.ops.elementwise import exp, sqrt, where
from kernelry.ops.elementwise_family import Unary, declare_binary, declare_unary

unary, binary = partial(declare_unary, __name__), partial(declare_binary, __name__)


def _one_less_square(x: Tensor) -> Tensor:
    return (1 - x) * (1 + x)  # accurate near 1


def _asinh_grad(dy: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return dy / cosh(y)


def _acosh_grad(dy: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return dy / (sqrt(x - 1) * sqrt(x + 1))


def _over_squared_radius(side: Tensor, a: Tensor, b: Tensor) -> Tensor:
    radius = hypot(a, b)
    return where(radius == math.inf, 0, side) / radius / radius


def _share_of_radius(side: Tensor, radius: Tensor) -> Tensor:
    return side / where(radius == 0, 1, radius)


def _share_of_sum(a: Tensor, b: Tensor) -> Tensor:
    """exp(a) / (exp(a) + exp(b)), also for infinities."""
    tie = (a == b) & (abs(a) == math.inf)
    return exp(-logaddexp(0, where(tie, 0, b) - where(tie, 0, a)))


sin = unary("sin", "Sin", INEXACT, "The sine of x.", lambda dy, x, y: dy * cos(x))
cos: Unary = unary("cos", "Cos", INEXACT, "The cosine of x.", lambda dy, x, y: -dy * sin(x))
tan = unary("tan", "Tan", INEXACT, "The tangent of x.", lambda dy, x, y: dy * (1 + y * y))
asin = unary(
    "asin", "Asin", INEXACT, "The inverse of sin.", lambda dy, x, y: dy / sqrt(_one_less_square(x))
)
acos = unary(
    "acos", "Acos", INEXACT, "The inverse of cos.", lambda dy, x, y: -dy / sqrt(_one_less_square(x))
)
atan = unary("atan", "Atan", INEXACT, "The inverse of tan.", lambda dy, x, y: dy / (1 + x * x))
sinh = unary("sinh", "Sinh", INEXACT, "The hyperbolic sine of x.", lambda dy, x, y: dy * cosh(x))
cosh: Unary = unary(
    "cosh", "Cosh", INEXACT, "The hyperbolic cosine of x.", lambda dy, x, y: dy * sinh(x)
)
asinh = unary("asinh", "Asinh", INEXACT, "The inverse of sinh.", _asinh_grad)
acosh = unary("acosh", "Acosh", INEXACT, "The inverse of cosh.", _acosh_grad)
atanh = unary(
    "atanh", "Atanh", INEXACT, "The inverse of tanh.", lambda dy, x, y: dy / _one_less_square(x)
)
log2 = unary("log2", "Log2", INEXACT, "log(x) / log(2).", lambda dy, x, y: dy / x / math.log(2))
log10 = unary(
    "log10", "Log10", INEXACT, "log(x) / log(10).", lambda dy, x, y: dy / x / math.log(10)
)

atan2 = binary(
    "atan2",
    "Atan2",
    FLOATING,
    "The angle of the point (b, a).",
    lambda dy, a, b, y: dy * _over_squared_radius(b, a, b),
    lambda dy, a, b, y: -dy * _over_squared_radius(a, a, b),
    properties=["jumps"],
)
hypot = binary(
    "hypot",
    "Hypot",
    FLOATING,
    "sqrt(a * a + b * b), without overflow.",
    lambda dy, a, b, y: dy * _share_of_radius(a, y),
    lambda dy, a, b, y: dy * _share_of_radius(b, y),
    commutative=True,
)
logaddexp = binary(
    "logaddexp",
    "LogAddExp",
    FLOATING,
    "log(exp(a) + exp(b)), without overflow.",
    lambda dy, a, b, y: dy * _share_of_sum(a, b),
    lambda dy, a, b, y: dy * _share_of_sum(b, a),
    commutative=True,
)
