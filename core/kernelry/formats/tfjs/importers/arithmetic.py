"""Elementwise ops."""

import math
from collections.abc import Callable
from functools import reduce

from kernelry.engine.data import dtypes
from kernelry.engine.data.tensor import Tensor
from kernelry.formats.activations import scaled_elu, softsign
from kernelry.formats.tfjs.importers.operands import LAYOUTS, along_channels, matched, number
from kernelry.formats.tfjs.registry import imports
from kernelry.graph.tracing import constant_storage
from kernelry.ops import activations, bitwise, elementwise, rounding, transcendental
from kernelry.ops.elementwise import maximum, minimum, sqrt, square, where
from kernelry.ops.gating import where_greater
from kernelry.ops.promotion import cast

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a // b if a.dtype.kind == "i" else a / b


def _divide_no_nan(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind != "f":
        return where(b == 0, 0, _divide(a, where(b == 0, 1, b)))
    # Compared in this form, the choice stays in a compiled plan of floats.
    smallest = 2.0**-149
    return where_greater(smallest, abs(b), 0, a / where_greater(smallest, abs(b), 1, b))


def _complex(a: Tensor, b: Tensor) -> Tensor:
    """`b * 1j` has a real part of `b * 0`, which is NaN unless `b` is finite."""
    upward, downward, unknown = (complex(0, n) for n in (math.inf, -math.inf, math.nan))
    other = where(b > 0, upward, where(b < 0, downward, unknown))
    imaginary = where(rounding.isfinite(b), cast(b, dtypes.complex64) * 1j, other)
    return cast(a, dtypes.complex64) + imaginary


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{
        op: getattr(module, op.lower())
        for module, ops in (
            (elementwise, "Abs Conj Exp Expm1 Floor Imag Log Log1p Real Reciprocal Sign Sqrt"),
            (elementwise, "Square Tanh"),
            (rounding, "Ceil IsFinite IsInf IsNan Round"),
            (transcendental, "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan"),
            (activations, "Elu Erf Relu Relu6 Sigmoid"),
        )
        for op in ops.split()
    },
    "ComplexAbs": elementwise.abs,
    "LogicalNot": bitwise.logical_not,
    "Neg": elementwise.negative,
    "Rint": rounding.round,
    "Rsqrt": lambda x: 1 / sqrt(x),
    "Selu": lambda x: scaled_elu(x, _SELU_ALPHA, _SELU_SCALE),
    "Softplus": activations.softplus,
    "Softsign": softsign,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": elementwise.add,
    "AddV2": elementwise.add,
    "Atan2": transcendental.atan2,
    "BitwiseAnd": bitwise.bitwise_and,
    "Complex": _complex,
    "Div": _divide,
    "DivNoNan": _divide_no_nan,
    "Equal": elementwise.equal,
    "FloorDiv": rounding.floor_divide,
    "FloorMod": rounding.remainder,
    "Greater": elementwise.greater,
    "GreaterEqual": elementwise.greater_equal,
    "Less": elementwise.less,
    "LessEqual": elementwise.less_equal,
    "LogicalAnd": bitwise.logical_and,
    "LogicalOr": bitwise.logical_or,
    "Maximum": maximum,
    "Minimum": minimum,
    "Mod": rounding.remainder,
    "Mul": elementwise.multiply,
    "NotEqual": elementwise.not_equal,
    "Pow": elementwise.pow,
    "Prelu": activations.prelu,
    "RealDiv": _divide,
    "SquaredDifference": lambda a, b: square(a - b),
    "Sub": elementwise.subtract,
}


def _import_unary(op: str, function: Callable[[Tensor], Tensor]) -> None:
    imports(op)(lambda x: function(x))


def _import_binary(op: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    imports(op)(lambda a, b: function(*matched(a, b)))


for _op, _unary in _UNARY.items():
    _import_unary(_op, _unary)
for _op, _binary in _BINARY.items():
    _import_binary(_op, _binary)


@imports("AddN")
def add_all(first: Tensor, *rest: Tensor) -> Tensor:
    return reduce(elementwise.add, matched(first, *rest))


@imports("BiasAdd", only={"data_format": LAYOUTS})
def add_bias(x: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Tensor:
    return elementwise.add(*matched(x, along_channels(bias, x, data_format)))


@imports("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.2) -> Tensor:
    return activations.leaky_relu(x, alpha)


@imports("ClipByValue")
def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    fixed = all(y.ndim == 0 and constant_storage(y) is not None for y in (low, high))
    if fixed and x.dtype.kind == "f":
        return elementwise.clip(x, number(low), number(high))
    return minimum(maximum(x, cast(low, x.dtype)), cast(high, x.dtype))


@imports("SelectV2")
def select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(cast(condition, dtypes.bool_), *matched(a, b))


@imports("Select")
def select_rows(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """In this older form, a 1-D condition chooses along the first axis."""
    if a.ndim > 1 and condition.shape == a.shape[:1]:
        condition = condition.reshape(condition.size, *[1] * (a.ndim - 1))
    return select(condition, a, b)
