"""Declaring an elementwise op in one line: its checks, samples, gradient rule and function."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch, dispatch_binary
from kernelry.engine.registry.ops import register_op
from kernelry.ops.arguments import broadcast_shapes, require_float
from kernelry.ops.promotion import promote, shared_dtype
from kernelry.ops.reduction import sum_to
from kernelry.ops.sample_data import Rng, extremes, values

Unary = Callable[[Any], Tensor]

_NO_ATTRS: Attrs = {}
_UNARY_SHAPES = [((),), ((3,),), ((2, 3, 5),), ((1003,),), ((0, 3),)]
BINARY_SHAPES = [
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
    sample_points: Sequence[float] = (),
    derivatives: Sequence[Callable[..., Tensor]] = (),
    **traits: Any,
) -> None:
    """`derivatives` holds, for each input, its gradient as a function of `(dy, *inputs, y)`."""

    def grad(dy: Tensor, given: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
        def share(key: str) -> Tensor:
            derivative = derivatives[inputs.index(key)]
            return sum_to(derivative(dy, *given.values(), outputs[0], **attrs), given[key].shape)

        # Put off, since one of two operands is often a constant.
        return {key: partial(share, key) if len(inputs) > 1 else share(key) for key in inputs}

    def infer(given: Inputs, attrs: Attrs) -> Spec:
        for attr, number in attrs.items():
            require_float(name, attr, number)
        shape = broadcast_shapes(name, {key: spec.shape for key, spec in given.items()})
        return Spec(shape, result(shared_dtype(name, given, allowed)))

    def samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
        usual = dtypes.float32 if dtypes.float32 in allowed else allowed[0]
        for chosen in sample_attrs:
            for shapes in _UNARY_SHAPES if len(inputs) == 1 else BINARY_SHAPES:
                yield (
                    {k: values(rng, s, usual) for k, s in zip(inputs, shapes, strict=True)},
                    chosen,
                )
            for length in (3, 1003) if usual is dtypes.float32 else ():
                yield {key: extremes(rng, (length,)) for key in inputs}, chosen
        for dtype in (dtypes.float16, dtypes.float64, dtypes.int32, dtypes.complex64):
            if dtype in allowed:
                yield {key: values(rng, (4, 5), dtype) for key in inputs}, _NO_ATTRS
        if sample_points:
            yield {key: np.array(sample_points, usual) for key in inputs}, _NO_ATTRS

    traits = {"samples": samples, "grad": grad if derivatives else None, **traits}
    register_op(name, inputs, attrs, infer=infer, doc=doc, kind="elementwise", **traits)


def flat(dy: Tensor, *_: Tensor) -> Tensor:
    """The derivative of a function that is constant between its jumps."""
    return dispatch("BroadcastTo", {"x": as_tensor("grad", 0, dy.dtype)}, {"shape": dy.shape})


def _named(function: Any, module: str, name: str, doc: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    function.__module__ = module  # where pickle will look for it


def declare_unary(
    module: str,
    name: str,
    kernel: str,
    allowed: tuple[DType, ...],
    doc: str,
    *derivatives: Callable[..., Tensor],
    **traits: Any,
) -> Unary:
    """Declare a kernel of `x`, and return its function, for `module` to keep."""
    declare_elementwise(kernel, ("x",), allowed, doc, derivatives=derivatives, **traits)
    inexact = dtypes.int32 not in allowed

    def function(x: Any, /) -> Tensor:
        if type(x) is not Tensor or (inexact and x._storage.spec.dtype.kind not in "fc"):
            (x,) = promote(kernel, x, inexact=inexact)
        return dispatch(kernel, {"x": x}, _NO_ATTRS)

    _named(function, module, name, doc)
    return function


def declare_binary(
    module: str,
    name: str,
    kernel: str,
    allowed: tuple[DType, ...],
    doc: str,
    *derivatives: Callable[..., Tensor],
    **traits: Any,
) -> Callable[[Any, Any], Tensor]:
    """Declare a kernel of `a` and `b`, and return its function, for `module` to keep."""
    declare_elementwise(kernel, ("a", "b"), allowed, doc, derivatives=derivatives, **traits)
    inexact = dtypes.int32 not in allowed

    def function(a: Any, b: Any, /) -> Tensor:
        if (
            type(a) is not Tensor
            or type(b) is not Tensor
            or (dtype := a._storage.spec.dtype) is not b._storage.spec.dtype
            or (inexact and dtype.kind not in "fc")
        ):
            a, b = promote(kernel, a, b, inexact=inexact)
        return dispatch_binary(kernel, a, b)

    _named(function, module, name, doc)
    return function
