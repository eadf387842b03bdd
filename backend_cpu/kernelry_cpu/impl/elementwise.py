"""Elementwise kernels and activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.impl.backend import Array, implements, widened


def relu(x: Array) -> Any:
    return np.maximum(x, 0)


def relu6(x: Array) -> Any:
    return np.clip(x, 0, 6)


def elu(x: Array) -> Array:
    return np.where(x < 0, np.expm1(x), x)


def sigmoid(x: Array) -> Any:
    return (1 / (1 + np.exp(-widened(x)))).astype(x.dtype, copy=False)


def prelu(x: Array, slopes: Any) -> Array:
    return np.where(x < 0, x * slopes, x)


def _unless_integer(rounding: Callable[[Array], Any], x: Array) -> Any:
    return x if x.dtype.kind in "iu" else rounding(x)


def _expm1(x: Array) -> Any:
    if x.dtype.kind != "c":
        return np.expm1(x)
    # NumPy's own gives NaN for infinite parts, and -0 for -0.
    return np.where(np.isfinite(x) & (x != 0), np.expm1(x), np.exp(x) - 1)


def _squared_difference(a: Array, b: Array) -> Any:
    difference = np.asarray(a - b)
    return np.square(difference, out=difference)


def _floor_divide(a: Array, b: Array) -> Any:
    y = np.floor_divide(a, b)
    if a.dtype.kind == "f" and (np.isinf(a).any() or np.isinf(b).any()):
        # NumPy follows Python, in which inf // 2 is NaN and 2 // -inf is -1.
        return np.where(np.isinf(a) | np.isinf(b), a / b, y)
    return y


def _power(a: Array, b: Array) -> Any:
    if b.ndim == 0 and b.item() == 2:
        return np.square(a)
    if a.dtype.kind != "i":
        return np.power(a, b)
    # NumPy refuses negative integer exponents; only 1 and -1 do not round to 0 under them.
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


UNARY: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Expm1": _expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Tanh": np.tanh,
    "Floor": partial(_unless_integer, np.floor),
    "Ceil": partial(_unless_integer, np.ceil),
    "Trunc": partial(_unless_integer, np.trunc),
    "Round": partial(_unless_integer, np.rint),
    "Sign": np.sign,
    "Conj": np.conj,
    "Real": np.real,
    "Imag": np.imag,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Log2": np.log2,
    "Log10": np.log10,
    "IsFinite": np.isfinite,
    "IsInf": np.isinf,
    "SignBit": np.signbit,
    "BitwiseNot": np.invert,
    "Relu": relu,
    "Relu6": relu6,
    "Elu": elu,
    "Sigmoid": sigmoid,
}
BINARY: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Multiply": np.multiply,
    "RealDiv": np.divide,
    "Pow": _power,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Prelu": prelu,
    "SquaredDifference": _squared_difference,
    "FloorDiv": _floor_divide,
    "Mod": np.remainder,
    "Atan2": np.arctan2,
    "Hypot": np.hypot,
    "LogAddExp": np.logaddexp,
    "CopySign": np.copysign,
    "NextAfter": np.nextafter,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "LeftShift": np.left_shift,
    "RightShift": np.right_shift,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
}

for _name, _function in {**UNARY, **BINARY}.items():
    kr.register_kernel(_name, "reference")(kr.ArrayKernel(_function))


@implements("LeakyRelu")
def leaky_relu(x: Array, alpha: float) -> Array:
    return prelu(x, alpha)


@implements("ClipByValue")
def clip(x: Array, min: float, max: float) -> Any:
    return np.clip(x, min, max)


@implements("Select")
def select(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)


@implements("Cast")
def cast(x: Array, dtype: np.dtype[Any]) -> Array:
    return x.astype(dtype)
