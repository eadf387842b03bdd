"""Elementwise arithmetic, comparisons and logic."""

import math
from collections.abc import Callable
from functools import partial, reduce

from kernelry.engine.data.dtypes import float64
from kernelry.engine.data.tensor import Tensor
from kernelry.formats.onnx.importers.operands import wide
from kernelry.formats.onnx.registry import imports
from kernelry.ops import bitwise, elementwise, rounding, transcendental
from kernelry.ops.activations import erf
from kernelry.ops.creation import astype
from kernelry.ops.elementwise import abs, where

_DIRECT: dict[str, Callable[..., Tensor]] = {
    "Abs": elementwise.abs,
    "Neg": elementwise.negative,
    "Sqrt": elementwise.sqrt,
    "Exp": elementwise.exp,
    "Log": elementwise.log,
    "Floor": elementwise.floor,
    "Ceil": rounding.ceil,
    "Round": rounding.round,
    "Sign": elementwise.sign,
    "Log1p": elementwise.log1p,
    "Expm1": elementwise.expm1,
    "Erf": lambda x: astype(erf(wide(x)), x.dtype),
    "Sin": transcendental.sin,
    "Cos": transcendental.cos,
    "Tan": transcendental.tan,
    "Asin": transcendental.asin,
    "Acos": transcendental.acos,
    "Atan": transcendental.atan,
    "Sinh": transcendental.sinh,
    "Cosh": transcendental.cosh,
    "Asinh": transcendental.asinh,
    "Acosh": transcendental.acosh,
    "Atanh": transcendental.atanh,
    "Reciprocal": lambda x: 1 / x,
    "Add": elementwise.add,
    "Sub": elementwise.subtract,
    "Mul": elementwise.multiply,
    "Equal": elementwise.equal,
    "Less": elementwise.less,
    "LessOrEqual": elementwise.less_equal,
    "Greater": elementwise.greater,
    "GreaterOrEqual": elementwise.greater_equal,
    "IsNaN": rounding.isnan,
    "Not": bitwise.logical_not,
    "And": bitwise.logical_and,
    "Or": bitwise.logical_or,
    "Xor": bitwise.logical_xor,
    "BitwiseNot": bitwise.bitwise_invert,
    "BitwiseAnd": bitwise.bitwise_and,
    "BitwiseOr": bitwise.bitwise_or,
    "BitwiseXor": bitwise.bitwise_xor,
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
    """Each term is first divided by a power of two, which is exact, so that no sum overflows."""
    share = 0.5 ** len(rest).bit_length()
    total = _combine(elementwise.add, *(wide(x) * share for x in (first, *rest)))
    return astype(total / ((1 + len(rest)) * share), first.dtype)


@imports("BitShift", only={"direction": ("LEFT", "RIGHT")})
def bit_shift(x: Tensor, bits: Tensor, *, direction: str) -> Tensor:
    return x << bits if direction == "LEFT" else x >> bits


@imports("Mod", only={"fmod": (0, 1)})
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    """With the sign of `b`, or with `fmod` that of `a`."""
    if fmod and a.dtype.kind == "f":
        # Not by abs, whose slope at 0 is 0: that of the result is 1 there, and at each multiple.
        sign = rounding.copysign(1, a)
        return (a * sign) % abs(b) * sign
    rest = a % b
    return where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest) if fmod else rest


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
    return (a - modulo(a, b, fmod=1)) // b
