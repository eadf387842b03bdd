"""Elementwise arithmetic, comparisons and logic."""

import math
from collections.abc import Callable
from functools import partial, reduce

from kernelry.engine.dtypes import float64, uint64
from kernelry.engine.tensor import Tensor
from kernelry.formats.onnx.registry import imports
from kernelry.ops import elementwise
from kernelry.ops.creation import astype
from kernelry.ops.elementwise import abs, where

_DIRECT: dict[str, Callable[..., Tensor]] = {
    "Abs": elementwise.abs,
    "Neg": elementwise.negative,
    "Sqrt": elementwise.sqrt,
    "Exp": elementwise.exp,
    "Log": elementwise.log,
    "Floor": elementwise.floor,
    "Ceil": lambda x: -elementwise.floor(-x),
    "Reciprocal": lambda x: 1 / x,
    "Add": elementwise.add,
    "Sub": elementwise.subtract,
    "Mul": elementwise.multiply,
    "Equal": elementwise.equal,
    "Less": elementwise.less,
    "LessOrEqual": elementwise.less_equal,
    "Greater": elementwise.greater,
    "GreaterOrEqual": elementwise.greater_equal,
    "IsNaN": lambda x: elementwise.not_equal(x, x),
    "Not": lambda x: elementwise.equal(x, False),
    "And": elementwise.minimum,
    "Or": elementwise.maximum,
    "Xor": elementwise.not_equal,
    "Where": elementwise.where,
}
_VARIADIC = {"Sum": elementwise.add, "Max": elementwise.maximum, "Min": elementwise.minimum}


def _combine(function: Callable[[Tensor, Tensor], Tensor], first: Tensor, *rest: Tensor) -> Tensor:
    return reduce(function, rest, first)


for _op, _function in _DIRECT.items():
    imports(_op)(_function)
for _op, _function in _VARIADIC.items():
    imports(_op)(partial(_combine, _function))


@imports("Mean")
def mean(first: Tensor, *rest: Tensor) -> Tensor:
    return _combine(elementwise.add, first, *rest) / (1 + len(rest))


@imports("Sign")
def sign(x: Tensor) -> Tensor:
    return where(x > 0, 1, x if x.dtype.kind == "u" else where(x < 0, -1, x))


@imports("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return where(x < 0, bool(detect_negative), bool(detect_positive)) > (abs(x) != math.inf)


@imports("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if x.dtype.kind != "f" and exponent.dtype.kind == "f":
        return astype(astype(x, float64) ** exponent, x.dtype)
    if x.dtype.kind == "f" and exponent.dtype.itemsize > x.dtype.itemsize:
        return astype(x**exponent, x.dtype)
    return x ** astype(exponent, x.dtype)


@imports("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers round toward zero."""
    if a.dtype.kind == "f":
        return a / b
    if a.dtype.itemsize < 8:
        return astype(astype(a, float64) / b, a.dtype)
    size = astype(_long_division(astype(abs(a), uint64), astype(abs(b), uint64)), a.dtype)
    return where((a < 0) == (b < 0), size, -size)


def _long_division(a: Tensor, b: Tensor) -> Tensor:
    """Exact for uint64, which float64 cannot hold: two estimates from below, then the last one."""

    def estimate(rest: Tensor) -> Tensor:
        return astype(astype(rest, float64) / b * (1 - 2**-50), uint64)

    quotient = estimate(a)
    quotient = quotient + estimate(a - quotient * b)
    return quotient + astype(a - quotient * b >= b, uint64)
