"""Layer normalization, and RMS normalization, which is the same without the centring."""

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import FLOATING, require_dtype
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.names import NewName
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops import arguments
from kernelry.ops.elementwise import sqrt
from kernelry.ops.manipulation import operand_as, result_as
from kernelry.ops.promotion import cast, promote, shared_dtype
from kernelry.ops.reduction import mean, sum_to, widened
from kernelry.ops.sample_data import Rng, values, with_one

LAYER_NORM, RMS_NORM = NewName("LayerNorm"), NewName("RMSNorm")
_PARAMETERS = {LAYER_NORM: ("scale", "offset"), RMS_NORM: ("scale",)}
_NEEDS = ("Mean", "Multiply", "Add", "Sqrt", "RealDiv")


def layer_norm(
    x: Any, scale: Any = None, offset: Any = None, *, epsilon: float = 1e-5, axis: Any = -1
) -> Tensor:
    """`x` with mean 0 and variance 1 over `axis` (one or several), times `scale`, plus `offset`.

    With one axis, 1-D parameters lie along it; others broadcast against `x`.
    """
    return _norm("layer_norm", LAYER_NORM, x, {"scale": scale, "offset": offset}, epsilon, axis)


def rms_norm(x: Any, scale: Any = None, *, epsilon: float = 1e-6, axis: Any = -1) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, with the mean over `axis` (one or several).

    With one axis, a 1-D `scale` lies along it; any other broadcasts against `x`.
    """
    return _norm("rms_norm", RMS_NORM, x, {"scale": scale}, epsilon, axis)


def _norm(op: str, kernel: str, x: Any, optional: Inputs, epsilon: Any, axis: Any) -> Tensor:
    given = {"x": x} | {name: value for name, value in optional.items() if value is not None}
    parameters = dict(zip(given, promote(op, *given.values(), inexact=True), strict=True))
    x = parameters.pop("x")
    require_dtype(op, x.dtype, FLOATING)
    axes = arguments.normalize_axes(op, axis, x.ndim)
    epsilon = arguments.real_number(op, "epsilon", epsilon)
    for name, parameter in parameters.items():
        own = parameter.shape
        if len(axes) == len(own) == 1:
            own += (1,) * (x.ndim - 1 - axes[0])
        arguments.require_broadcasts_to(op, name, own, "x", x.shape)
        parameters[name] = operand_as(parameter, own)
    first = x.ndim - len(axes)
    if not axes or axes[0] != first:
        return cast(_scaled(_normalized(kernel, x, axes, epsilon)[0], parameters), x.dtype)
    row, length = x.shape[first:], math.prod(x.shape[first:])
    along_row = arguments.with_rank(row, x.ndim)
    fits = all(arguments.with_rank(p.shape, x.ndim) == along_row for p in parameters.values())
    inputs = {"x": operand_as(x if fits else widened(x), (*x.shape[:first], length))}
    inputs |= {name: operand_as(p, (length,)) for name, p in parameters.items() if fits}
    y = result_as(dispatch(kernel, inputs, {"epsilon": epsilon}), x.shape)
    return y if fits else cast(_scaled(y, parameters), x.dtype)


def _normalized(kernel: str, x: Tensor, axes: Any, epsilon: float) -> tuple[Tensor, Tensor]:
    """Before the parameters, and what it was divided by. Squares would overflow float16."""
    x = widened(x)
    if kernel is LAYER_NORM:
        x = x - mean(x, axis=axes, keepdims=True)
    deviation = sqrt(mean(x * x, axis=axes, keepdims=True) + epsilon)
    return x / deviation, deviation


def _scaled(y: Tensor, parameters: Inputs) -> Tensor:
    y = y * parameters["scale"] if "scale" in parameters else y
    return y + parameters["offset"] if "offset" in parameters else y


def _by_parts(kernel: str, inputs: Inputs, attrs: Attrs) -> Tensor:
    x = inputs["x"]
    return cast(_scaled(_normalized(kernel, x, -1, attrs["epsilon"])[0], inputs), x.dtype)


def _grad(kernel: str, dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    x, dy = inputs["x"], widened(dy)
    forward = cache(lambda: _normalized(kernel, x, -1, attrs["epsilon"]))

    def dx() -> Tensor:
        unit, deviation = forward()
        d_unit = dy * inputs["scale"] if "scale" in inputs else dy
        across = d_unit - unit * mean(d_unit * unit, axis=-1, keepdims=True)
        if kernel is LAYER_NORM:
            across = across - mean(d_unit, axis=-1, keepdims=True)
        return cast(across / deviation, x.dtype)

    shares = {
        "x": dx,
        "scale": lambda: cast(sum_to(dy * forward()[0], x.shape[-1:]), x.dtype),
        "offset": lambda: cast(sum_to(dy, x.shape[-1:]), x.dtype),
    }
    return {name: shares[name] for name in inputs}


def _infer(kernel: str, inputs: Inputs, attrs: Attrs) -> Spec:
    x = inputs["x"]
    arguments.require_float(kernel, "epsilon", attrs["epsilon"])
    if not x.ndim:
        raise ShapeError(f"{kernel}: x has shape (). Pass an array with an axis to normalize.")
    for name in _PARAMETERS[kernel]:  # type: ignore[index]
        if name in inputs and inputs[name].shape != x.shape[-1:]:
            raise ShapeError(
                f"{kernel}: {name} {inputs[name].shape} does not fit x {x.shape}. "
                f"The kernel takes shape {x.shape[-1:]}."
            )
    return Spec(x.shape, shared_dtype(kernel, inputs, FLOATING))


def _samples(names: tuple[str, ...], rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for shape in ((1,), (5, 3), (2, 3, 19), (3, 384), (2, 1003), (0, 3)):
        yield {"x": values(rng, shape)} | {name: values(rng, shape[-1:]) for name in names}, {}
    yield {"x": values(rng, (4, 33))}, {"epsilon": 0.5}
    yield {"x": values(rng, (4, 33)), names[-1]: values(rng, (33,))}, {"epsilon": 1e-12}
    # Far from zero, a variance from the mean of squares loses its digits.
    yield {"x": values(rng, (3, 64)) + 100}, {}
    yield {"x": np.zeros((2, 32), np.float32)}, {}
    yield {"x": with_one(rng, (3, 21), np.nan)}, {}
    yield {"x": values(rng, (4, 20), np.float16) * 100}, {}


for _kernel, _epsilon, _needs, _doc in (
    (LAYER_NORM, 1e-5, ("Sub",), "(x - mean(x)) / sqrt(variance(x) + epsilon) * scale + offset"),
    (RMS_NORM, 1e-6, (), "x / sqrt(mean(x * x) + epsilon) * scale"),
):
    register_op(
        _kernel,
        ("x", *(f"{name}?" for name in _PARAMETERS[_kernel])),
        {"epsilon": _epsilon},
        infer=partial(_infer, _kernel),
        grad=partial(_grad, _kernel),
        decompositions=[Decomposition(partial(_by_parts, _kernel), needs=(*_needs, *_NEEDS))],
        samples=partial(_samples, _PARAMETERS[_kernel]),
        doc=f"{_doc} over the last axis, whose length the parameters have.",
        layer=True,
        properties=["rowwise"],
    )
