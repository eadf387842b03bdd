"""Batch normalization and softmax."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import FLOATING, require_dtype
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops import arguments, reduction
from kernelry.ops.elementwise import exp, log, sqrt
from kernelry.ops.manipulation import operand_as
from kernelry.ops.promotion import cast, promote, promote_named, shared_dtype
from kernelry.ops.sample_data import Rng, values, with_one
from kernelry.ops.stop_gradient import held_constant


def batch_norm(
    x: Any,
    mean: Any,
    variance: Any,
    offset: Any = None,
    scale: Any = None,
    *,
    epsilon: float = 1e-3,
    axis: int = -1,
) -> Tensor:
    """`(x - mean) * scale / sqrt(variance + epsilon) + offset`.

    1-D parameters lie along `axis`; others broadcast against `x`.
    """
    op = "FusedBatchNorm"
    required = {"x": x, "mean": mean, "variance": variance}
    inputs = promote_named(op, required, offset=offset, scale=scale)
    shape = inputs["x"].shape
    axis = arguments.normalize_axis(op, axis, max(len(shape), 1))
    for name, given in inputs.items():
        if name != "x" and given.ndim == 1 and shape:
            if given.size not in (1, shape[axis]):
                raise ShapeError(
                    f"{op}: {name} {given.shape} does not fit axis {axis} of x {shape}. "
                    f"Use shape ({shape[axis]},), or another axis."
                )
            inputs[name] = operand_as(given, given.shape + (1,) * (len(shape) - 1 - axis))
    attrs = {"epsilon": arguments.real_number(op, "epsilon", epsilon)}
    return dispatch(op, inputs, attrs)


def softmax(x: Any, /, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    x = as_tensor("Softmax", x)
    attrs = {"axis": arguments.normalize_axis("Softmax", axis, x.ndim)}
    return dispatch("Softmax", {"x": x}, attrs)


def log_softmax(x: Any, /, axis: int = -1) -> Tensor:
    """`log(softmax(x))`, which stays finite where the softmax underflows."""
    (x,) = promote("log_softmax", x, inexact=True)
    require_dtype("log_softmax", x.dtype, FLOATING)
    axis = arguments.normalize_axis("log_softmax", axis, x.ndim)
    if x.size == 0:
        return exp(x)
    wide = reduction.widened(x)
    # Any shift gives the same result, so no gradient need pass through the maximum.
    shifted = wide - held_constant(reduction.max(wide, axis=axis, keepdims=True))
    return cast(shifted - log(reduction.sum(exp(shifted), axis=axis, keepdims=True)), x.dtype)


def _infer_batch_norm(inputs: Inputs, attrs: Attrs) -> Spec:
    op, x = "FusedBatchNorm", inputs["x"]
    arguments.require_float(op, "epsilon", attrs["epsilon"])
    for name, spec in inputs.items():
        arguments.require_broadcasts_to(op, name, spec.shape, "x", x.shape)
    return Spec(x.shape, shared_dtype(op, inputs, FLOATING))


def _batch_norm_by_parts(inputs: Inputs, attrs: Attrs) -> Any:
    factor = inputs.get("scale", 1) / sqrt(inputs["variance"] + attrs["epsilon"])
    y = (inputs["x"] - inputs["mean"]) * factor
    return y + inputs["offset"] if "offset" in inputs else y


def _batch_norm_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    x, mean, variance = inputs["x"], inputs["mean"], inputs["variance"] + attrs["epsilon"]
    deviation = sqrt(variance)
    factor = inputs.get("scale", 1) / deviation

    @cache
    def d_factor() -> Tensor:
        return reduction.sum_to(dy * (x - mean), factor.shape)

    dx = cache(lambda: dy * factor)
    return {
        "x": dx,
        "mean": lambda: -reduction.sum_to(dx(), mean.shape),
        "variance": lambda: reduction.sum_to(d_factor() * factor, variance.shape) / (-2 * variance),
        "offset": lambda: reduction.sum_to(dy, inputs["offset"].shape),
        "scale": lambda: reduction.sum_to(d_factor() / deviation, inputs["scale"].shape),
    }


def _batch_norm_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    layouts = [((2, 3, 5, 19), (19,)), ((2, 3, 4, 5), (3, 1, 1)), ((3, 7), (3, 7)), ((5,), ())]
    optionals = [(), ("offset",), ("scale",), ("offset", "scale")]
    for (shape, own), extra in product([*layouts, ((0, 3), (3,))], optionals):
        inputs = {name: values(rng, own) for name in ("mean", "variance", *extra)}
        inputs |= {"x": values(rng, shape), "variance": np.asarray(np.abs(inputs["variance"]))}
        yield inputs, {"epsilon": 0.5} if extra else {}
    for x in (with_one(rng, (3, 5), np.nan), with_one(rng, (3, 5), np.inf), rng.random((3, 5))):
        yield {"x": x, "mean": values(rng, (3, 1), x.dtype), "variance": np.zeros(5, x.dtype)}, {}
    wide = {name: values(rng, (67,)) for name in ("mean", "offset", "scale")}
    yield {"x": values(rng, (2, 67)), "variance": np.abs(values(rng, (67,))), **wide}, {}


def _infer_softmax(inputs: Inputs, attrs: Attrs) -> Spec:
    x = inputs["x"]
    axis = arguments.normalize_axis("Softmax", attrs["axis"], x.ndim)
    arguments.require_canonical("Softmax", "axis", attrs["axis"], axis)
    return Spec(x.shape, shared_dtype("Softmax", inputs, FLOATING))


def _softmax_by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    x, axis = inputs["x"], attrs["axis"]
    if x.size == 0:
        return exp(x)
    powers = exp(x - reduction.max(x, axis=axis, keepdims=True))
    return powers / reduction.sum(powers, axis=axis, keepdims=True)


def _softmax_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    y = outputs[0]
    return {"x": y * (dy - reduction.sum(dy * y, axis=attrs["axis"], keepdims=True))}


def _softmax_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for shape in ((1,), (3, 1003), (2, 3, 19), (0, 3)):
        for axis in range(len(shape)):
            yield {"x": values(rng, shape)}, {"axis": axis}
    for shift in (1000, -1000):
        yield {"x": values(rng, (3, 5)) + shift}, {"axis": 1}
    for special in (np.nan, np.inf, -np.inf):
        yield {"x": with_one(rng, (3, 21), special)}, {"axis": 1}
    for dtype in (np.float16, np.float64):
        yield {"x": values(rng, (4, 5), dtype)}, {"axis": 1}


register_op(
    "FusedBatchNorm",
    ("x", "mean", "variance", "offset?", "scale?"),
    {"epsilon": 1e-3},
    infer=_infer_batch_norm,
    grad=_batch_norm_grad,
    decompositions=[
        Decomposition(_batch_norm_by_parts, needs=("Add", "Sub", "Multiply", "RealDiv", "Sqrt"))
    ],
    samples=_batch_norm_samples,
    doc="(x - mean) * scale / sqrt(variance + epsilon) + offset, all broadcast against x.",
    kind="elementwise",
)
register_op(
    "Softmax",
    ("x",),
    {"axis": 0},
    infer=_infer_softmax,
    grad=_softmax_grad,
    decompositions=[
        Decomposition(_softmax_by_parts, needs=("Max", "Sub", "Exp", "Sum", "RealDiv"))
    ],
    samples=_softmax_samples,
    doc="exp(x) / sum(exp(x)) along axis.",
    properties=["nonnegative", "any_layout"],
)
