"""The activation functions."""

from typing import Any

from kernelry.engine.dispatch import dispatch
from kernelry.engine.dtypes import FLOATING, REAL
from kernelry.engine.op_registry import Decomposition
from kernelry.engine.spec import Attrs, Inputs
from kernelry.engine.tensor import Tensor
from kernelry.ops.arguments import real_number
from kernelry.ops.elementwise import (
    binary,
    declare_elementwise,
    exp,
    expm1,
    maximum,
    minimum,
    unary,
    where,
)
from kernelry.ops.promotion import promote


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
    scaling="positive",
    decompositions=[Decomposition(_relu_by_parts, needs=("Maximum",))],
)
relu6 = unary(
    "relu6",
    "Relu6",
    REAL,
    "x clamped to the range from 0 to 6; NaN stays NaN.",
    decompositions=[Decomposition(_relu6_by_parts, needs=("Maximum", "Minimum"))],
)
elu = unary(
    "elu",
    "Elu",
    FLOATING,
    "exp(x) - 1 where x < 0, else x.",
    decompositions=[Decomposition(_elu_by_parts, needs=("Less", "Expm1", "Select"))],
)
sigmoid = unary(
    "sigmoid",
    "Sigmoid",
    FLOATING,
    "1 / (1 + exp(-x)).",
    decompositions=[Decomposition(_sigmoid_by_parts, needs=("Neg", "Exp", "Add", "RealDiv"))],
)
prelu = binary(
    "prelu",
    "Prelu",
    FLOATING,
    "a * b where a < 0, else a; the slopes b broadcast.",
    scaling="positive",
    decompositions=[Decomposition(_prelu_by_parts, needs=("Less", "Multiply", "Select"))],
)


def leaky_relu(x: Any, /, alpha: float = 0.2) -> Tensor:
    """`alpha * x` where `x < 0`, else `x`."""
    if isinstance(alpha, Tensor):
        return prelu(x, alpha)
    (x,) = promote("LeakyRelu", x, inexact=True)
    attrs = {"alpha": real_number("LeakyRelu", "alpha", alpha)}
    return dispatch("LeakyRelu", {"x": x}, attrs)


declare_elementwise(
    "LeakyRelu",
    ("x",),
    FLOATING,
    "alpha * x where x < 0, else x.",
    attrs={"alpha": 0.2},
    sample_attrs=({}, {"alpha": -0.5}, {"alpha": 3.0}),
    scaling="positive",
    decompositions=[Decomposition(_leaky_relu_by_parts, needs=("Prelu",))],
)
