"""Ops that select elements."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Length
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import IndexingError, ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import register_op
from kernelry.ops.arguments import MAX_STEP, integers, normalize_axis, require_canonical
from kernelry.ops.elementwise import where
from kernelry.ops.manipulation import along, broadcast_to, movement_samples, pad, reshape
from kernelry.ops.promotion import shared_dtype
from kernelry.ops.sample_data import Rng, values


class Pick(NamedTuple):
    """Evenly spaced positions. Unlike a `range`, it can be made of free lengths."""

    start: Length
    size: Length
    step: Length = 1


def sliced(x: Tensor, picks: Sequence[Pick]) -> Tensor:
    """The elements of `x` at one range of positions along each axis."""
    attrs = {
        "begin": tuple(pick.start if pick.size else 0 for pick in picks),
        "size": tuple(pick.size for pick in picks),
        "strides": tuple(pick.step if pick.step != 1 and pick.size > 1 else 1 for pick in picks),
    }
    return dispatch("Slice", {"x": x}, attrs)


def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Tensor:
    """The entries of `x` at `indices` along `axis`, or of the flattened `x` for None."""
    x = as_tensor("GatherV2", x)
    if axis is None:
        x, axis = reshape(x, x.size), 0
    inputs = {"x": x, "indices": as_tensor("GatherV2", indices)}
    if isinstance(indices, list | tuple) and inputs["indices"].size == 0:
        inputs["indices"] = as_tensor("GatherV2", indices, dtypes.int64)
    attrs = {"axis": normalize_axis("GatherV2", axis, x.ndim)}
    return dispatch("GatherV2", inputs, attrs)


def _infer_slice(inputs: Inputs, attrs: Attrs) -> Spec:
    x = inputs["x"]
    for name, given in attrs.items():
        require_canonical("Slice", name, given, integers("Slice", name, given))
    begin, size, strides = attrs["begin"], attrs["size"], attrs["strides"]
    fits = len(begin) == len(size) == len(strides) == x.ndim and all(
        map(_lies_within, begin, size, strides, x.shape)
    )
    if not fits:
        raise IndexingError(
            f"Slice: begin {begin}, size {size} and strides {strides} do not lie within x "
            f"{x.shape}. Give each one entry for each axis."
        )
    return Spec(size, x.dtype)


def _lies_within(first: int, count: int, step: int, length: int) -> bool:
    if count < 0 or step == 0 or (abs(step) > MAX_STEP and abs(step) > length):
        return False
    if count == 0:
        return 0 <= first <= length
    return 0 <= first < length and 0 <= first + (count - 1) * step < length


def _infer_gather(inputs: Inputs, attrs: Attrs, op: str = "GatherV2") -> Spec:
    x, indices = inputs["x"], inputs["indices"]
    dtypes.require_dtype(f"{op} (indices)", indices.dtype, dtypes.INTEGER)
    axis = normalize_axis(op, attrs["axis"], x.ndim)
    require_canonical(op, "axis", attrs["axis"], axis)
    return Spec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _slice_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    shape = inputs["x"].shape
    if dy.size == 0:
        return {"x": broadcast_to(dy.dtype.type(0), shape)}
    picks = [*map(Pick, attrs["begin"], attrs["size"], attrs["strides"])]
    if any(pick.step < 0 for pick in picks):
        dy = dy[tuple(slice(None, None, -1 if pick.step < 0 else 1) for pick in picks)]
    for axis, pick in enumerate(picks):
        if abs(pick.step) > 1 and pick.size > 1:
            dy = _spaced(dy, axis, abs(int(pick.step)))
    firsts = [first + (size - 1) * min(step, 0) for first, size, step in picks]
    widths = [(first, n - first - m) for first, n, m in zip(firsts, shape, dy.shape, strict=True)]
    return {"x": pad(dy, widths)}


def _spaced(x: Tensor, axis: int, step: int) -> Tensor:
    """`x` with `step - 1` zeros between its entries along `axis`."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    rows = pad(reshape(x, (-1, 1, math.prod(after))), ((0, 0), (0, step - 1), (0, 0)))
    return along(
        reshape(rows, (*before, length * step, *after)), axis, slice((length - 1) * step + 1)
    )


def _gather_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    zeros = broadcast_to(dy.dtype.type(0), inputs["x"].shape)
    return {"x": scatter(zeros, inputs["indices"], dy, attrs["axis"], add=True)}


def scatter(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, *, add: bool = False
) -> Tensor:
    """`x`, with `updates` put into or added to the entries that `take` would select."""
    inputs = {"x": x, "indices": indices, "updates": updates}
    return dispatch("Scatter", inputs, {"axis": axis, "add": add})


def _infer_scatter(inputs: Inputs, attrs: Attrs) -> Spec:
    x, updates = inputs["x"], inputs["updates"]
    require_canonical("Scatter", "add", attrs["add"], bool(attrs["add"]))
    selected = _infer_gather(inputs, attrs, "Scatter")
    if updates.shape != selected.shape:
        raise ShapeError(
            f"Scatter: updates {updates.shape} must have the shape of the selected entries, "
            f"{selected.shape}."
        )
    return Spec(x.shape, shared_dtype("Scatter", {"x": x, "updates": updates}, dtypes.ALL))


def _scatter_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    indices, axis, zero = inputs["indices"], attrs["axis"], dy.dtype.type(0)
    selected = take(dy, indices, axis=axis)
    if attrs["add"]:
        return {"x": dy, "updates": selected}
    # Of several updates to one entry, only the last has any effect.
    numbers = as_tensor("Scatter", np.arange(indices.size).reshape(indices.shape))
    last = take(scatter(broadcast_to(0, dy.shape[axis]), indices, numbers), indices) == numbers
    effective = reshape(last, (*last.shape, *[1] * (dy.ndim - axis - 1)))
    return {
        "x": scatter(dy, indices, broadcast_to(zero, selected.shape), axis),
        "updates": where(effective, selected, zero),
    }


def _scatter_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for (inputs, attrs), add in product(_gather_samples(rng), (False, True)):
        updates = values(rng, np.take(inputs["x"], inputs["indices"], attrs["axis"]).shape)
        yield {**inputs, "updates": updates}, {**attrs, "add": add}


def _gather_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for axis, shape in ((0, (4,)), (1, (2, 3)), (2, ()), (1, (0,))):
        indices = np.asarray(rng.integers(-3, 3, shape))
        yield {"x": values(rng, (3, 5, 7)), "indices": indices}, {"axis": axis}


register_op(
    "Slice",
    ("x",),
    {"begin": (), "size": (), "strides": ()},
    infer=_infer_slice,
    grad=_slice_grad,
    samples=movement_samples(
        ((5, 21), {"begin": (1, 2), "size": (3, 17), "strides": (1, 1)}),
        ((2, 7, 6, 3), {"begin": (0, 1, 0, 0), "size": (2, 3, 3, 3), "strides": (1, 2, 2, 1)}),
        ((3, 6), {"begin": (2, 5), "size": (3, 3), "strides": (-1, -2)}),
        ((3, 6), {"begin": (0, 0), "size": (0, 6), "strides": (1, 1)}),
    ),
    doc="Along each axis, size elements from begin on, strides apart (which may be negative).",
    kind="movement",
    properties=["any_layout"],
)
register_op(
    "GatherV2",
    ("x", "indices"),
    {"axis": 0},
    infer=_infer_gather,
    grad=_gather_grad,
    samples=_gather_samples,
    doc="The entries of x at indices along axis; negative indices count from the end.",
    kind="movement",
    properties=["any_layout"],
)
register_op(
    "Scatter",
    ("x", "indices", "updates"),
    {"axis": 0, "add": False},
    infer=_infer_scatter,
    grad=_scatter_grad,
    samples=_scatter_samples,
    doc="x with updates added to, or put in order into, the entries that GatherV2 selects.",
)
