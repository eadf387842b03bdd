"""The activation functions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from kernelry.engine.data.dtypes import FLOATING, REAL, require_dtype
from kernelry.engine.data.spec import Attrs, Inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import Decomposition
from kernelry.ops.arguments import real_number
from kernelry.ops.elementwise import exp, expm1, log1p, maximum, minimum, where
from kernelry.ops.elementwise_family import declare_binary, declare_elementwise, declare_unary
from kernelry.ops.gating import where_greater
from kernelry.ops.promotion import cast, promote
from kernelry.ops.reduction import sum_to, widened

unary, binary = partial(declare_unary, __name__), partial(declare_binary, __name__)


def times_slope(dy: Tensor, slope: Tensor) -> Tensor:
    """0 where the slope has vanished, even for the infinite `dy` that a gate's `x * f(x)` sends."""
    return where_greater(slope, 0, dy, 0) * slope


# The gradient before an activation from the one after it, where the output is enough to tell.
# The slope at relu's and relu6's kinks is 0, as in TensorFlow and PyTorch.
GRADIENTS_FROM_OUTPUT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda dy, y: where_greater(y, 0, dy, 0),
    "relu6": lambda dy, y: where_greater(y, 0, where_greater(6, y, dy, 0), 0),
    "elu": lambda dy, y: where_greater(y, 0, dy, dy * (y + 1)),
    "sigmoid": lambda dy, y: times_slope(dy, y * (1 - y)),
}


def _from_output(name: str) -> Callable[..., Tensor]:
    return lambda dy, x, y: GRADIENTS_FROM_OUTPUT[name](dy, y)


def sloped_gradient(dy: Tensor, x: Tensor, slopes: Any) -> Tensor:
    return sum_to(where_greater(x, 0, dy, dy * slopes), x.shape)


def slopes_gradient(dy: Tensor, x: Tensor, slopes: Tensor) -> Tensor:
    return sum_to(where_greater(x, 0, 0, dy * x), slopes.shape)


def _prelu_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    x, slopes = inputs["a"], inputs["b"]
    return {
        "a": lambda: sloped_gradient(dy, x, slopes),
        "b": lambda: slopes_gradient(dy, x, slopes),
    }


def _leaky_relu_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    return {"x": sloped_gradient(dy, inputs["x"], attrs["alpha"])}


def _relu_by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    return maximum(inputs["x"], 0)


def _relu6_by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    return minimum(maximum(inputs["x"], 0), 6)


def _elu_by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    x = inputs["x"]
    return where(x < 0, expm1(x), x)


def _sigmoid_by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    return 1 / (1 + exp(-inputs["x"]))


def _prelu_by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    x = inputs["a"]
    return where(x < 0, x * inputs["b"], x)


def _leaky_relu_by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    return prelu(inputs["x"], attrs["alpha"])


relu = unary(
    "relu",
    "Relu",
    REAL,
    "0 where x < 0, else x; NaN stays NaN.",
    _from_output("relu"),
    scaling="positive",
    decompositions=[Decomposition(_relu_by_parts, needs=("Maximum",))],
    properties=["nonnegative", "idempotent"],
)
relu6 = unary(
    "relu6",
    "Relu6",
    REAL,
    "x clamped to the range from 0 to 6; NaN stays NaN.",
    _from_output("relu6"),
    decompositions=[Decomposition(_relu6_by_parts, needs=("Maximum", "Minimum"))],
    properties=["nonnegative", "idempotent"],
)
elu = unary(
    "elu",
    "Elu",
    FLOATING,
    "exp(x) - 1 where x < 0, else x.",
    _from_output("elu"),
    decompositions=[Decomposition(_elu_by_parts, needs=("Less", "Expm1", "Select"))],
)
sigmoid = unary(
    "sigmoid",
    "Sigmoid",
    FLOATING,
    "1 / (1 + exp(-x)).",
    _from_output("sigmoid"),
    decompositions=[Decomposition(_sigmoid_by_parts, needs=("Neg", "Exp", "Add", "RealDiv"))],
    properties=["nonnegative"],
)
prelu = binary(
    "prelu",
    "Prelu",
    FLOATING,
    "a * b where a < 0, else a; the slopes b broadcast.",
    scaling="positive",
    grad=_prelu_grad,
    decompositions=[Decomposition(_prelu_by_parts, needs=("Less", "Multiply", "Select"))],
)
erf = unary(
    "erf",
    "Erf",
    FLOATING,
    "The error function.",
    lambda dy, x, y: times_slope(dy, exp(-(x * x))) * (2 / math.sqrt(math.pi)),
)


def leaky_relu(x: Any, /, alpha: float = 0.2) -> Tensor:
    """`alpha * x` where `x < 0`, else `x`."""
    if isinstance(alpha, Tensor):
        return prelu(x, alpha)
    (x,) = promote("LeakyRelu", x, inexact=True)
    attrs = {"alpha": real_number("LeakyRelu", "alpha", alpha)}
    return dispatch("LeakyRelu", {"x": x}, attrs)


def silu(x: Any, /) -> Tensor:
    """`x * sigmoid(x)`, also known as swish."""
    return _in_floats("silu", x, lambda x: x * sigmoid(x))


def softplus(x: Any, /) -> Tensor:
    """`log(1 + exp(x))`, in which exp cannot overflow."""
    # |x| with the negative side's slope at 0, as relu has. That of abs would make the total 0.
    return _in_floats("softplus", x, lambda x: relu(x) + log1p(exp(-leaky_relu(x, -1.0))))


def _in_floats(op: str, x: Any, formula: Callable[[Tensor], Tensor]) -> Tensor:
    (x,) = promote(op, x, inexact=True)
    require_dtype(op, x.dtype, FLOATING)
    return cast(formula(widened(x)), x.dtype)


declare_elementwise(
    "LeakyRelu",
    ("x",),
    FLOATING,
    "alpha * x where x < 0, else x.",
    attrs={"alpha": 0.2},
    sample_attrs=({}, {"alpha": -0.5}, {"alpha": 3.0}),
    scaling="positive",
    grad=_leaky_relu_grad,
    decompositions=[Decomposition(_leaky_relu_by_parts, needs=("Prelu",))],
)
