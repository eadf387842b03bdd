"""Sorting, and searching in what is sorted. NaN comes after every number."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tables import listed, shape_tensor
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import register_op
from kernelry.ops.arguments import normalize_axis, one_of, shape_from_data
from kernelry.ops.arrangement import flip
from kernelry.ops.creation import numbered
from kernelry.ops.cumulative import declare_along_axis
from kernelry.ops.indexing import take
from kernelry.ops.promotion import cast, promote, shared_dtype
from kernelry.ops.sample_data import Rng, extremes

_SIDES = ("left", "right")


def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` in order along `axis`."""
    x = as_tensor("Sort", x)
    y = dispatch("Sort", {"x": x}, {"axis": normalize_axis("Sort", axis, x.ndim)})
    return flip(y, axis=axis) if descending else y


def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that put `x` in order along `axis`. Equal elements always keep their order."""
    x = as_tensor("ArgSort", x)
    axis = normalize_axis("ArgSort", axis, x.ndim)
    if descending:
        last: int = x.shape[axis] - 1
        return last - flip(argsort(flip(x, axis=axis), axis=axis), axis=axis)
    return dispatch("ArgSort", {"x": x}, {"axis": axis})


def searchsorted(x: Any, queries: Any, /, *, side: str = "left", sorter: Any = None) -> Tensor:
    """Where each query would go in the sorted vector `x`: on that `side` of its equals."""
    x, queries = promote("SearchSorted", x, queries)
    inputs = {"x": x if sorter is None else take(x, sorter, axis=0), "queries": queries}
    return dispatch("SearchSorted", inputs, {"side": one_of("SearchSorted", "side", side, _SIDES)})


def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Tensor:
    """For each line of `x` along `axis`, its entries at the matching line of `indices`."""
    op = "take_along_axis"
    y, indices = as_tensor(op, x), as_tensor(op, indices)
    axis = normalize_axis(op, axis, y.ndim)
    dtypes.require_dtype(f"{op} (indices)", indices.dtype, dtypes.INTEGER)
    if indices.ndim != y.ndim:
        raise ShapeError(
            f"{op}: x {y.shape} and indices {indices.shape} must have equally many axes. "
            "For a plain list of indices, use kr.take."
        )
    lines = [numbered((n, *[1] * (y.ndim - 1 - i))) for i, n in enumerate(y.shape)]
    return y[(*lines[:axis], indices, *lines[axis + 1 :])]


def true_positions(op: str, mask: Tensor) -> Tensor:
    """Where the flattened `mask` is true."""
    with shape_from_data(op):
        (count,) = listed(mask.sum())
    return argsort(~mask.flatten())[:count]


def nonzero(x: Any, /) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements other than zero, in row-major order."""
    x = as_tensor("nonzero", x)
    if x.ndim == 0:
        raise ShapeError("nonzero: a 0-d x has no indices. Give it an axis with x[None].")
    rest, indices = true_positions("nonzero", cast(x, dtypes.bool_)), []
    for length in x.shape[:0:-1]:
        divisor = shape_tensor((length,), rest.dtype)
        indices.append(rest % divisor)
        rest = rest // divisor
    return rest, *indices[::-1]


def _sort_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    ranks = argsort(argsort(inputs["x"], **attrs), **attrs)
    return {"x": take_along_axis(dy, ranks, **attrs)}


def _infer_search(inputs: Inputs, attrs: Attrs) -> Spec:
    one_of("SearchSorted", "side", attrs["side"], _SIDES)
    shared_dtype("SearchSorted", inputs, dtypes.ALL)
    if inputs["x"].ndim != 1:
        raise ShapeError(f"SearchSorted: x has shape {inputs['x'].shape}. Pass a sorted vector.")
    return Spec(inputs["queries"].shape, dtypes.int64)


def _search_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for side in _SIDES:
        for length, shape in ((19, (3, 5)), (7, ()), (0, (2,))):
            x, queries = np.sort(extremes(rng, (length,))), extremes(rng, shape)
            yield {"x": x, "queries": queries}, {"side": side}


declare_along_axis("Sort", dtypes.ALL, "x in rising order along axis.", grad=_sort_grad)
declare_along_axis("ArgSort", dtypes.ALL, "The indices of a stable Sort.", result=dtypes.int64)
register_op(
    "SearchSorted",
    ("x", "queries"),
    {"side": "left"},
    infer=_infer_search,
    samples=_search_samples,
    doc="How many elements of the sorted x are below (left) or not above (right) each query.",
)
