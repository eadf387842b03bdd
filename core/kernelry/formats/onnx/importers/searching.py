"""Operators that rank elements, and those whose result's shape depends on data."""

import math
from collections.abc import Callable
from functools import partial

from kernelry.engine.data.dtypes import int64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import count_steps
from kernelry.formats.onnx.importers.operands import ints
from kernelry.formats.onnx.registry import imports
from kernelry.ops import reduction, sorting
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.arrangement import flip, moveaxis, stack
from kernelry.ops.creation import asarray, zeros
from kernelry.ops.elementwise import maximum
from kernelry.ops.indexing import take
from kernelry.ops.layers.suppression import SUPPRESSION, suppress, unpadded
from kernelry.ops.layers.top_k import ranked
from kernelry.ops.manipulation import concat, reshape
from kernelry.ops.promotion import promote
from kernelry.ops.sets import unique_all


def _position(
    find: Callable[..., Tensor],
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    y = find(flip(x, axis=axis) if select_last_index else x, axis=axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - y if select_last_index else y


imports("ArgMax")(partial(_position, reduction.argmax))
imports("ArgMin")(partial(_position, reduction.argmin))


@imports("TopK", max_outputs=2)
def top_k_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> list[Tensor]:
    return top_k(x, asarray([k]), axis=axis)


@imports("TopK", since=10, max_outputs=2)
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    (count,), axis = ints(k), normalize_axis("TopK", axis, x.ndim)
    if not 0 <= count <= x.shape[axis]:
        raise ModelError(f"k is {count}, but axis {axis} of x {x.shape} has {x.shape[axis]}.")
    return [*ranked(x, count, axis, bool(largest))]


@imports("NonZero")
def nonzero(x: Tensor) -> Tensor:
    indices = stack(sorting.nonzero(x if x.ndim else x[None]))
    return indices if x.ndim else indices[:0]


@imports("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return take(x, sorting.true_positions("Compress", condition), axis=axis)


@imports("Unique", max_outputs=4)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    keys = reshape(x, x.size) if axis is None else _slice_ranks(moveaxis(x, axis, 0))
    _, firsts, inverse, counts = unique_all(keys)
    if not sorted:
        order = sorting.argsort(firsts)
        firsts, counts = take(firsts, order), take(counts, order)
        inverse = take(sorting.argsort(order), inverse)
    return [take(x, firsts, axis=axis), firsts, inverse, counts]


def _slice_ranks(x: Tensor) -> Tensor:
    """A number for each entry of the first axis, which orders them as a dictionary would."""
    rows, ranks = reshape(x, (len(x), math.prod(x.shape[1:]))), zeros(len(x), dtype=int64)

    def ranks_of(keys: Tensor) -> Tensor:
        return sorting.searchsorted(sorting.sort(keys), keys)

    count_steps(rows.shape[1])
    for column in range(rows.shape[1]):
        ranks = ranks_of(ranks * len(x) + ranks_of(rows[:, column]))
    return ranks


@imports("NonMaxSuppression", only={"center_point_box": (0, 1)})
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if center_point_box:
        centres, halves = boxes[..., :2], maximum(boxes[..., 2:], 0) / 2
        boxes = concat([centres - halves, centres + halves], axis=-1)
    most, overlap, least = (
        None if x is None or not x.size else x for x in (most, iou_threshold, score_threshold)
    )
    (limit,) = [0] if most is None else ints(most)
    overlap = asarray(0.0) if overlap is None else overlap
    boxes, scores = promote(SUPPRESSION, boxes, scores)
    selected, _, count = suppress(boxes, scores, limit, overlap, least)
    return unpadded(selected, count)
