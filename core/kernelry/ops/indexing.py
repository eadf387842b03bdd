"""Ops that select elements."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelry.engine import dtypes
from kernelry.engine.conversion import as_tensor
from kernelry.engine.dispatch import dispatch
from kernelry.engine.errors import IndexingError, TraceError
from kernelry.engine.op_registry import register_op
from kernelry.engine.spec import Attrs, Inputs, Spec
from kernelry.engine.tensor import Tensor
from kernelry.ops.arguments import MAX_STEP, integers, normalize_axis, require_canonical
from kernelry.ops.manipulation import movement_samples, reshape, result_as
from kernelry.ops.sample_data import Rng, values


def getitem(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, for ints, slices, None and one ellipsis."""
    items = list(index) if type(index) is tuple else [index]
    dots = [i for i, item in enumerate(items) if item is Ellipsis]
    unnamed = x.ndim - (sum(item is not None for item in items) - len(dots))
    if unnamed < 0 or len(dots) > 1:
        raise IndexingError(
            f"Slice: index {index!r} does not fit shape {x.shape}. "
            f"Index at most {x.ndim} axes, with at most one ellipsis."
        )
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * unnamed
    picks: list[range] = []
    shape = []
    for item in items:
        if item is not None:
            picks.append(_pick(item, len(picks), x.shape[len(picks)]))
        if item is None or isinstance(item, slice):
            shape.append(1 if item is None else len(picks[-1]))
    attrs = {
        "begin": tuple(pick.start if pick else 0 for pick in picks),
        "size": tuple(map(len, picks)),
        "strides": tuple(pick.step if len(pick) > 1 else 1 for pick in picks),
    }
    return result_as(dispatch("Slice", {"x": x}, attrs), tuple(shape))


def _pick(item: Any, axis: int, length: int) -> range:
    try:
        if isinstance(item, slice):
            return range(length)[item]
        if not isinstance(item, bool):
            position = range(length)[operator.index(item)]
            return range(position, position + 1)
    except IndexError:
        raise IndexingError(
            f"Slice: index {item} is out of range for axis {axis} of length {length}. "
            f"Use {-length} to {length - 1}."
        ) from None
    except TraceError:
        raise
    except (TypeError, ValueError):
        pass
    raise IndexingError(
        f"Slice: {item!r} is not a valid index. Use ints, slices with a step other than 0, "
        "None and an ellipsis; for an array of indices, use kr.take."
    )


def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Tensor:
    """The entries of `x` at `indices` along `axis`, or of the flattened `x` for None."""
    x = as_tensor("GatherV2", x)
    if axis is None:
        x, axis = reshape(x, x.size), 0
    inputs = {"x": x, "indices": as_tensor("GatherV2", indices)}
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
    if count < 0 or not 0 < abs(step) <= max(length, MAX_STEP):
        return False
    if count == 0:
        return 0 <= first <= length
    return 0 <= first < length and 0 <= first + (count - 1) * step < length


def _infer_gather(inputs: Inputs, attrs: Attrs) -> Spec:
    x, indices = inputs["x"], inputs["indices"]
    dtypes.require_dtype("GatherV2 (indices)", indices.dtype, dtypes.INTEGER)
    axis = normalize_axis("GatherV2", attrs["axis"], x.ndim)
    require_canonical("GatherV2", "axis", attrs["axis"], axis)
    return Spec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _gather_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for axis, shape in ((0, (4,)), (1, (2, 3)), (2, ()), (1, (0,))):
        indices = np.asarray(rng.integers(-3, 3, shape))
        yield {"x": values(rng, (3, 5, 7)), "indices": indices}, {"axis": axis}


register_op(
    "Slice",
    ("x",),
    {"begin": (), "size": (), "strides": ()},
    infer=_infer_slice,
    samples=movement_samples(
        ((5, 21), {"begin": (1, 2), "size": (3, 17), "strides": (1, 1)}),
        ((2, 7, 6, 3), {"begin": (0, 1, 0, 0), "size": (2, 3, 3, 3), "strides": (1, 2, 2, 1)}),
        ((3, 6), {"begin": (2, 5), "size": (3, 3), "strides": (-1, -2)}),
        ((3, 6), {"begin": (0, 0), "size": (0, 6), "strides": (1, 1)}),
    ),
    doc="Along each axis, size elements from begin on, strides apart (which may be negative).",
)
register_op(
    "GatherV2",
    ("x", "indices"),
    {"axis": 0},
    infer=_infer_gather,
    samples=_gather_samples,
    doc="The entries of x at indices along axis; negative indices count from the end.",
)
