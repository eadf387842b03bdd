"""Elementwise kernels and activations."""

from collections.abc import Callable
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


def _floor(x: Array) -> Any:
    return np.floor(x) if x.dtype.kind == "f" else x


def _power(a: Array, b: Array) -> Any:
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
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Tanh": np.tanh,
    "Floor": _floor,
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
    return np.minimum(np.maximum(x, min), max)


@implements("Select")
def select(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)


@implements("Cast")
def cast(x: Array, dtype: np.dtype[Any]) -> Array:
    return x.astype(dtype)
