"""Ops in which each element of the result depends on the same element of broadcast inputs."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import PYTHON_NUMBERS, as_tensor
from kernelry.engine.data.dtypes import ALL, FLOATING, INEXACT, NUMERIC, ORDERED, REAL, DType
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops.arguments import broadcast_shapes
from kernelry.ops.elementwise_family import (
    BINARY_SHAPES,
    Unary,
    declare_binary,
    declare_unary,
    flat,
)
from kernelry.ops.elementwise_family import declare_elementwise as declare_elementwise
from kernelry.ops.promotion import cast, fresh, promote, shared_dtype
from kernelry.ops.reduction import sum_to
from kernelry.ops.sample_data import Rng, extremes, values

unary, binary = partial(declare_unary, __name__), partial(declare_binary, __name__)
_NO_ATTRS: Attrs = {}


def _magnitude_dtype(dtype: DType) -> DType:
    return {dtypes.complex64: dtypes.float32, dtypes.complex128: dtypes.float64}.get(dtype, dtype)


def _comparison(
    name: str, kernel: str, allowed: tuple[DType, ...], sign: str, **traits: Any
) -> Callable[[Any, Any], Tensor]:
    return binary(
        name, kernel, allowed, f"Where a {sign} b.", result=lambda _: dtypes.bool_, **traits
    )


def _abs_grad(dy: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return dy * (conj(sign(x)) if x.dtype.kind == "c" else sign(x))


def _sign_grad(dy: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind != "c":
        return flat(dy)
    return where(x == 0, 0, 1j * imag(dy * y) / where(x == 0, 1, x))


def _base_grad(dy: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
    known = b._storage.host
    if known is not None and known.all() and np.isfinite(known).all():
        return dy * b * a ** (b - 1)
    # 0 ** 0 and 0.5 ** inf are flat, where the formula gives 0 * inf.
    power = where((a == 0) & (b == 0), 1, a) ** (b - 1)
    return dy * where((power == 0) & (abs(b) == math.inf), 0, b) * power


def _exponent_grad(dy: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
    return dy * y * log(where((a == 0) | (y == 0), 1, a))


def _if_larger(dy: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Operands that tie share the gradient equally."""
    return where(a < b, 0, where(a == b, dy / 2, dy))


abs = unary(
    "abs",
    "Abs",
    NUMERIC,
    "|x|.",
    _abs_grad,
    result=_magnitude_dtype,
    scaling="positive",
    properties=["nonnegative", "idempotent"],
)
sign = unary("sign", "Sign", NUMERIC, "x / |x|, and 0 at 0.", _sign_grad, properties=["jumps"])
negative = unary("negative", "Neg", NUMERIC, "-x.", lambda dy, x, y: -dy, scaling="linear")
square = unary(
    "square", "Square", NUMERIC, "x * x.", lambda dy, x, y: dy * (2 * x), properties=["nonnegative"]
)
sqrt = unary("sqrt", "Sqrt", INEXACT, "The square root of x.", lambda dy, x, y: dy / (2 * y))
exp = unary(
    "exp", "Exp", INEXACT, "e to the power x.", lambda dy, x, y: dy * y, properties=["nonnegative"]
)
expm1 = unary(
    "expm1", "Expm1", INEXACT, "exp(x) - 1, accurate near 0.", lambda dy, x, y: dy * exp(x)
)
log = unary("log", "Log", INEXACT, "The natural logarithm of x.", lambda dy, x, y: dy / x)
log1p = unary(
    "log1p", "Log1p", INEXACT, "log(1 + x), accurate near 0.", lambda dy, x, y: dy / (1 + x)
)
tanh = unary(
    "tanh", "Tanh", INEXACT, "The hyperbolic tangent of x.", lambda dy, x, y: dy * (1 - y * y)
)
floor = unary(
    "floor",
    "Floor",
    REAL,
    "The largest whole number not above x.",
    flat,
    properties=["jumps", "idempotent"],
)

# A complex gradient is not conjugated, so an analytic function's rule is its real one.
conj: Unary = unary(
    "conj", "Conj", NUMERIC, "The complex conjugate of x.", lambda dy, x, y: conj(dy)
)
real = unary(
    "real",
    "Real",
    NUMERIC,
    "The real part of x.",
    lambda dy, x, y: cast(dy, x.dtype),
    result=_magnitude_dtype,
)
imag = unary(
    "imag",
    "Imag",
    NUMERIC,
    "The imaginary part of x.",
    lambda dy, x, y: dy * -1j if x.dtype.kind == "c" else flat(dy),
    result=_magnitude_dtype,
)

add = binary(
    "add",
    "Add",
    NUMERIC,
    "a + b.",
    lambda dy, *_: dy,
    lambda dy, *_: dy,
    commutative=True,
    properties=["jointly_linear"],
)
subtract = binary(
    "subtract",
    "Sub",
    NUMERIC,
    "a - b.",
    lambda dy, *_: dy,
    lambda dy, *_: -dy,
    properties=["jointly_linear"],
)
multiply = binary(
    "multiply",
    "Multiply",
    NUMERIC,
    "a * b.",
    lambda dy, a, b, y: dy * b,
    lambda dy, a, b, y: dy * a,
    scaling="linear",
    commutative=True,
)
divide = binary(
    "divide",
    "RealDiv",
    INEXACT,
    "a / b.",
    lambda dy, a, b, y: dy / b,
    lambda dy, a, b, y: -(dy / b) * y,
    scaling="linear",
)
pow = binary(
    "pow",
    "Pow",
    NUMERIC,
    "a to the power b; integers round toward zero.",
    _base_grad,
    _exponent_grad,
)
maximum = binary(
    "maximum",
    "Maximum",
    ORDERED,
    "The larger of a and b; NaN if either is.",
    lambda dy, a, b, y: _if_larger(dy, a, b),
    lambda dy, a, b, y: _if_larger(dy, b, a),
    commutative=True,
    properties=["picks", "jointly_positive"],
)
minimum = binary(
    "minimum",
    "Minimum",
    ORDERED,
    "The smaller of a and b; NaN if either is.",
    lambda dy, a, b, y: _if_larger(dy, b, a),
    lambda dy, a, b, y: _if_larger(dy, a, b),
    commutative=True,
    properties=["picks", "jointly_positive"],
)
declare_elementwise(
    "SquaredDifference",
    ("a", "b"),
    REAL,
    "(a - b) * (a - b).",
    derivatives=[lambda dy, a, b, y: dy * 2 * (a - b), lambda dy, a, b, y: dy * 2 * (b - a)],
    decompositions=[
        Decomposition(lambda given, _: square(given["a"] - given["b"]), ("Sub", "Square"))
    ],
    commutative=True,
)

equal = _comparison("equal", "Equal", ALL, "==", commutative=True)
not_equal = _comparison("not_equal", "NotEqual", ALL, "!=", commutative=True)
less = _comparison("less", "Less", ORDERED, "<")
less_equal = _comparison("less_equal", "LessEqual", ORDERED, "<=")
greater = _comparison("greater", "Greater", ORDERED, ">")
greater_equal = _comparison("greater_equal", "GreaterEqual", ORDERED, ">=")


def positive(x: Any, /) -> Tensor:
    """+x."""
    return fresh(as_tensor("positive", x))


def reciprocal(x: Any, /) -> Tensor:
    """1 / x."""
    return divide(1, x)


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """`x` limited to the range from `min` to `max`, either of which may be None."""
    arrays = [b for b in (min, max) if b is not None and type(b) not in (*PYTHON_NUMBERS, Weak)]
    y = promote("clip", x, *arrays)[0]
    if y.dtype in FLOATING and {type(min), type(max)} <= {int, float, type(None)}:
        low, high = -math.inf if min is None else min, math.inf if max is None else max
        if not math.isnan(low) and not math.isnan(high):
            bounds = {"min": float(low), "max": float(high)}
            return dispatch("ClipByValue", {"x": y}, bounds)
    if y.dtype in FLOATING and not arrays:
        # At a traced Python float, as at any other, x has no gradient.
        y = y if min is None else where(y <= min, min, maximum(y, min))
        return y if max is None else where(y >= max, max, minimum(y, max))
    y = fresh(y) if min is None else _bounded(maximum, y, min)
    return y if max is None else _bounded(minimum, y, max)


def _bounded(limit: Callable[[Any, Any], Tensor], x: Tensor, bound: Any) -> Tensor:
    if type(bound) is int and x.dtype.kind in "iu":
        extent = np.iinfo(x.dtype)
        bound = max(bound, extent.min) if limit is maximum else min(bound, extent.max)
    return limit(x, bound)


def _clip_grad(dy: Tensor, x: Tensor, y: Tensor, min: float, max: float) -> Tensor:
    """Zero at the bounds, as for relu and relu6, which the optimizer may put in its place."""
    return where(x <= min, 0, where(x >= max, 0, dy))


declare_elementwise(
    "ClipByValue",
    ("x",),
    FLOATING,
    "minimum(maximum(x, min), max); NaN stays NaN.",
    attrs={"min": -math.inf, "max": math.inf},
    sample_attrs=({"min": -1.0, "max": 2.5}, {"min": 0.0}, {"min": 2.0, "max": 1.0}),
    derivatives=[_clip_grad],
)


def where(condition: Any, a: Any, b: Any, /) -> Tensor:
    """`a` where `condition` is true, and `b` elsewhere."""
    a, b = promote("Select", a, b)
    inputs = {"condition": as_tensor("Select", condition), "a": a, "b": b}
    return dispatch("Select", inputs, _NO_ATTRS)


def _infer_select(inputs: Inputs, attrs: Attrs) -> Spec:
    dtypes.require_dtype("Select (condition)", inputs["condition"].dtype, (dtypes.bool_,))
    shape = broadcast_shapes("Select", {name: spec.shape for name, spec in inputs.items()})
    return Spec(shape, shared_dtype("Select", {"a": inputs["a"], "b": inputs["b"]}, ALL))


def _select_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    condition, a, b = inputs.values()
    return {
        "a": sum_to(where(condition, dy, 0), a.shape),
        "b": sum_to(where(condition, 0, dy), b.shape),
    }


def _select_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for a, b in BINARY_SHAPES:
        yield {"condition": values(rng, b, bool), "a": extremes(rng, a), "b": values(rng, b)}, {}


register_op(
    "Select",
    ("condition", "a", "b"),
    infer=_infer_select,
    grad=_select_grad,
    samples=_select_samples,
    doc="a where condition is true, else b; all three broadcast.",
    kind="elementwise",
    properties=["picks"],
)
