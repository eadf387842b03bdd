"""Weighted sums of entries along one axis: the kernel behind smooth resizing."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops import reduction
from kernelry.ops.arguments import normalize_axis, require_canonical
from kernelry.ops.indexing import scatter, take
from kernelry.ops.manipulation import broadcast_to, expand_dims, reshape
from kernelry.ops.promotion import shared_dtype
from kernelry.ops.sample_data import Rng, values

_KERNEL = "Resample"


def resample(x: Tensor, indices: Tensor, weights: Tensor, axis: int) -> Tensor:
    """Entry j along `axis` is the sum over taps t of `weights[t, j] * x[indices[t, j]]`."""
    return dispatch(_KERNEL, {"x": x, "indices": indices, "weights": weights}, {"axis": axis})


def _infer(inputs: Inputs, attrs: Attrs) -> Spec:
    x, indices, weights = inputs.values()
    dtypes.require_dtype(f"{_KERNEL} (indices)", indices.dtype, dtypes.INTEGER)
    dtype = shared_dtype(_KERNEL, {"x": x, "weights": weights}, dtypes.FLOATING)
    axis = normalize_axis(_KERNEL, attrs["axis"], x.ndim)
    require_canonical(_KERNEL, "axis", attrs["axis"], axis)
    if indices.ndim != 2 or indices.shape != weights.shape or indices.shape[0] == 0:
        raise ShapeError(
            f"{_KERNEL}: indices {indices.shape} and weights {weights.shape} must both be "
            "[taps, entries], with at least one tap."
        )
    return Spec((*x.shape[:axis], indices.shape[1], *x.shape[axis + 1 :]), dtype)


def _factors(inputs: Inputs, axis: int) -> Tensor:
    """The weights, such that their last axis broadcasts along `axis` of the result."""
    weights = inputs["weights"]
    return reshape(weights, (*weights.shape, *[1] * (inputs["x"].ndim - axis - 1)))


def _by_taps(inputs: Inputs, attrs: Attrs) -> Any:
    x, indices, axis = inputs["x"], inputs["indices"], attrs["axis"]
    factors = _factors(inputs, axis)
    terms = (take(x, indices[t], axis=axis) * factors[t] for t in range(len(indices)))
    return reduce(operator.add, terms)


def _grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    x, indices, axis = inputs["x"], inputs["indices"], attrs["axis"]
    each_tap, zeros = expand_dims(dy, axis), broadcast_to(dy.dtype.type(0), x.shape)
    others = tuple(i for i in range(each_tap.ndim) if i not in (axis, axis + 1))
    return {
        "x": lambda: scatter(zeros, indices, each_tap * _factors(inputs, axis), axis, add=True),
        "weights": lambda: reduction.sum(each_tap * take(x, indices, axis=axis), axis=others),
    }


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for shape, axis, taps, count, dtype in (
        ((2, 4, 5, 19), 1, 2, 7, np.float32),
        ((2, 4, 5, 3), 2, 2, 35, np.float32),
        ((3, 9), 1, 4, 3, np.float32),
        ((5,), 0, 1, 17, np.float32),
        ((3, 2), 0, 2, 0, np.float32),
        ((3, 5), 0, 3, 4, np.float64),
    ):
        indices = rng.integers(-shape[axis], shape[axis], (taps, count))
        x, weights = values(rng, shape, dtype), values(rng, indices.shape, dtype)
        yield {"x": x, "indices": indices, "weights": weights}, {"axis": axis}


register_op(
    _KERNEL,
    ("x", "indices", "weights"),
    {"axis": 0},
    infer=_infer,
    grad=_grad,
    decompositions=[Decomposition(_by_taps, needs=("GatherV2", "Multiply", "Add"))],
    samples=_samples,
    doc="Entry j along axis is the sum over taps t of weights[t, j] * x[indices[t, j]].",
    properties=["any_layout"],
)
