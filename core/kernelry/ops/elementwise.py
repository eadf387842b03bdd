"""Ops in which each element of the result depends on the same element of broadcast inputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernelry.engine import dtypes
from kernelry.engine.conversion import as_tensor
from kernelry.engine.dispatch import dispatch, dispatch_binary
from kernelry.engine.dtypes import ALL, FLOATING, INEXACT, NUMERIC, ORDERED, REAL, DType
from kernelry.engine.op_registry import register_op
from kernelry.engine.spec import Attrs, Inputs, Spec
from kernelry.engine.tensor import Tensor
from kernelry.ops.arguments import broadcast_shapes, require_float
from kernelry.ops.promotion import WeakFloat, promote, shared_dtype
from kernelry.ops.sample_data import Rng, extremes, values

# The kernels that commute with any rearrangement of their inputs' axes.
ELEMENTWISE = {"Cast", "Select", "FusedBatchNorm"}

_NO_ATTRS: Attrs = {}
_UNARY_SHAPES = [((),), ((3,),), ((2, 3, 5),), ((1003,),), ((0, 3),)]
_BINARY_SHAPES = [
    *(shapes * 2 for shapes in _UNARY_SHAPES),
    ((5, 19), ()),
    ((), (5, 19)),
    ((2, 3, 17), (17,)),
    ((3, 1), (1, 21)),
    ((2, 1, 3, 1, 2, 5), (4, 1, 3, 1, 5)),
    ((0, 3), (1, 3)),
]


def declare_elementwise(
    name: str,
    inputs: Sequence[str],
    allowed: tuple[DType, ...],
    doc: str,
    *,
    result: Callable[[DType], DType] = lambda dtype: dtype,
    attrs: Attrs = _NO_ATTRS,
    sample_attrs: Sequence[Attrs] = (_NO_ATTRS,),
    **traits: Any,
) -> None:
    def infer(given: Inputs, attrs: Attrs) -> Spec:
        for attr, number in attrs.items():
            require_float(name, attr, number)
        shape = broadcast_shapes(name, {key: spec.shape for key, spec in given.items()})
        return Spec(shape, result(shared_dtype(name, given, allowed)))

    def samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
        for chosen in sample_attrs:
            for shapes in _UNARY_SHAPES if len(inputs) == 1 else _BINARY_SHAPES:
                yield {k: values(rng, s) for k, s in zip(inputs, shapes, strict=True)}, chosen
            for length in (3, 1003):
                yield {key: extremes(rng, (length,)) for key in inputs}, chosen
        for dtype in (dtypes.float16, dtypes.float64, dtypes.int32, dtypes.complex64):
            if dtype in allowed:
                yield {key: values(rng, (4, 5), dtype) for key in inputs}, _NO_ATTRS

    ELEMENTWISE.add(name)
    register_op(name, inputs, attrs, infer=infer, samples=samples, doc=doc, **traits)


def _named(function: Any, name: str, doc: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc


def unary(
    name: str, kernel: str, allowed: tuple[DType, ...], doc: str, **traits: Any
) -> Callable[[Any], Tensor]:
    """Declare a kernel of `x`, and return its function."""
    declare_elementwise(kernel, ("x",), allowed, doc, **traits)
    inexact = dtypes.int32 not in allowed

    def function(x: Any, /) -> Tensor:
        if type(x) is not Tensor or (inexact and x._storage.spec.dtype.kind not in "fc"):
            if isinstance(x, WeakFloat) and kernel in _PYTHON_ARITHMETIC:
                return WeakFloat(function(x.exact))
            (x,) = promote(kernel, x, inexact=inexact)
        return dispatch(kernel, {"x": x}, _NO_ATTRS)

    _named(function, name, doc)
    return function


def binary(
    name: str, kernel: str, allowed: tuple[DType, ...], doc: str, **traits: Any
) -> Callable[[Any, Any], Tensor]:
    """Declare a kernel of `a` and `b`, and return its function."""
    declare_elementwise(kernel, ("a", "b"), allowed, doc, **traits)
    inexact = dtypes.int32 not in allowed

    def function(a: Any, b: Any, /) -> Tensor:
        if (
            type(a) is not Tensor
            or type(b) is not Tensor
            or (dtype := a._storage.spec.dtype) is not b._storage.spec.dtype
            or (inexact and dtype.kind not in "fc")
        ):
            if kernel in _PYTHON_ARITHMETIC and _would_be_python_floats(a, b):
                return WeakFloat(function(getattr(a, "exact", a), getattr(b, "exact", b)))
            a, b = promote(kernel, a, b, inexact=inexact)
        return dispatch_binary(kernel, a, b)

    _named(function, name, doc)
    return function


# Outside `jit`, Python computes `1 - rate` in float64 and the result is still a Python float.
_PYTHON_ARITHMETIC = {"Add", "Sub", "Multiply", "RealDiv", "Pow", "Neg", "Abs"}


def _would_be_python_floats(a: Any, b: Any) -> bool:
    types = {type(a), type(b)}
    return WeakFloat in types and types <= {WeakFloat, float, int, bool}


def _magnitude_dtype(dtype: DType) -> DType:
    return {dtypes.complex64: dtypes.float32, dtypes.complex128: dtypes.float64}.get(dtype, dtype)


def _comparison(
    name: str, kernel: str, allowed: tuple[DType, ...], sign: str
) -> Callable[[Any, Any], Tensor]:
    return binary(name, kernel, allowed, f"Where a {sign} b.", result=lambda _: dtypes.bool_)


abs = unary("abs", "Abs", NUMERIC, "|x|.", result=_magnitude_dtype, scaling="positive")
negative = unary("negative", "Neg", NUMERIC, "-x.", scaling="linear")
square = unary("square", "Square", NUMERIC, "x * x.")
sqrt = unary("sqrt", "Sqrt", INEXACT, "The square root of x.")
exp = unary("exp", "Exp", INEXACT, "e to the power x.")
expm1 = unary("expm1", "Expm1", INEXACT, "exp(x) - 1, accurate near 0.")
log = unary("log", "Log", INEXACT, "The natural logarithm of x.")
log1p = unary("log1p", "Log1p", INEXACT, "log(1 + x), accurate near 0.")
tanh = unary("tanh", "Tanh", INEXACT, "The hyperbolic tangent of x.")
floor = unary("floor", "Floor", REAL, "The largest whole number not above x.")

add = binary("add", "Add", NUMERIC, "a + b.")
subtract = binary("subtract", "Sub", NUMERIC, "a - b.")
multiply = binary("multiply", "Multiply", NUMERIC, "a * b.")
divide = binary("divide", "RealDiv", INEXACT, "a / b.")
pow = binary("pow", "Pow", NUMERIC, "a to the power b; integers round toward zero.")
maximum = binary("maximum", "Maximum", ORDERED, "The larger of a and b; NaN if either is.")
minimum = binary("minimum", "Minimum", ORDERED, "The smaller of a and b; NaN if either is.")

equal = _comparison("equal", "Equal", ALL, "==")
not_equal = _comparison("not_equal", "NotEqual", ALL, "!=")
less = _comparison("less", "Less", ORDERED, "<")
less_equal = _comparison("less_equal", "LessEqual", ORDERED, "<=")
greater = _comparison("greater", "Greater", ORDERED, ">")
greater_equal = _comparison("greater_equal", "GreaterEqual", ORDERED, ">=")


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """`x` limited to the range from `min` to `max`, either of which may be None."""
    y = as_tensor("clip", x)
    if y.dtype in FLOATING and {type(min), type(max)} <= {int, float, type(None)}:
        low, high = -math.inf if min is None else min, math.inf if max is None else max
        if not math.isnan(low) and not math.isnan(high):
            bounds = {"min": float(low), "max": float(high)}
            return dispatch("ClipByValue", {"x": y}, bounds)
    y = Tensor(y._storage, y.device) if min is None else maximum(y, min)
    return y if max is None else minimum(y, max)


declare_elementwise(
    "ClipByValue",
    ("x",),
    FLOATING,
    "minimum(maximum(x, min), max); NaN stays NaN.",
    attrs={"min": -math.inf, "max": math.inf},
    sample_attrs=({"min": -1.0, "max": 2.5}, {"min": 0.0}, {"min": 2.0, "max": 1.0}),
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


def _select_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for a, b in _BINARY_SHAPES:
        yield {"condition": values(rng, b, bool), "a": extremes(rng, a), "b": values(rng, b)}, {}


register_op(
    "Select",
    ("condition", "a", "b"),
    infer=_infer_select,
    samples=_select_samples,
    doc="a where condition is true, else b; all three broadcast.",
)
