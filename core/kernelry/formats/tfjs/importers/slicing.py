"""Ops that cut, join, gather and scatter."""

import math
from itertools import accumulate, pairwise
from typing import Any

from kernelry.engine.data import dtypes
from kernelry.engine.data.dims import Length
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import refuse_many_outputs
from kernelry.formats.tfjs.importers.operands import from_start, ints, matched, number, within
from kernelry.formats.tfjs.registry import imports
from kernelry.graph.tracing import DataNeeded
from kernelry.ops import reduction
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.arrangement import moveaxis, stack, unstack
from kernelry.ops.creation import arange, asarray, zeros
from kernelry.ops.indexing import scatter, take
from kernelry.ops.manipulation import along, broadcast_to, concat, reshape
from kernelry.ops.promotion import cast


def _axis(op: str, axis: Tensor, x: Tensor) -> int:
    return normalize_axis(op, int(number(axis)), x.ndim)


@imports("ConcatV2")
def joined(*tensors: Tensor) -> Tensor:
    return concat(matched(*tensors[:-1]), axis=int(number(tensors[-1])))


imports("Concat")(lambda axis, *tensors: joined(*tensors, axis))


@imports("Pack")
def packed(first: Tensor, *rest: Tensor, axis: int = 0) -> Tensor:
    """TF.js lets the shapes differ by axes of length 1."""

    def long_axes(x: Tensor) -> list[Length]:
        return [length for length in x.shape if length != 1]

    alike = [x.shape != first.shape and long_axes(x) == long_axes(first) for x in rest]
    others = [reshape(x, first.shape) if fits else x for x, fits in zip(rest, alike, strict=True)]
    return stack(matched(first, *others), axis=axis)


@imports("Unpack", max_outputs=None)
def unpacked(x: Tensor, *, axis: int = 0) -> tuple[Tensor, ...]:
    refuse_many_outputs(x.shape[normalize_axis("Unpack", axis, x.ndim)])
    return unstack(x, axis=axis)


def pieces(x: Tensor, lengths: list[Length], axis: int) -> tuple[Tensor, ...]:
    refuse_many_outputs(len(lengths))
    if sum(lengths) != x.shape[axis] or min(lengths) < 0:
        raise ModelError(f"axis {axis} of {x.shape} does not split into lengths {lengths}.")
    return tuple(along(x, axis, slice(*ends)) for ends in pairwise(accumulate(lengths, initial=0)))


@imports("Split", max_outputs=None)
def split_evenly(axis: Tensor, x: Tensor, *, num_split: int = 1) -> tuple[Tensor, ...]:
    refuse_many_outputs(num_split)
    at = _axis("Split", axis, x)
    return pieces(x, [x.shape[at] // num_split] * num_split, at)


@imports("SplitV", max_outputs=None)
def split(x: Tensor, sizes: Tensor, axis: Tensor) -> tuple[Tensor, ...]:
    at, lengths = _axis("SplitV", axis, x), ints(sizes)
    return pieces(x, [x.shape[at] - sum(lengths) - 1 if n == -1 else n for n in lengths], at)


@imports("Slice")
def sliced(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    counts = ints(size)
    try:
        starts = ints(begin)
    except DataNeeded:  # in the body of a loop
        if len(counts) != x.ndim or min(counts, default=0) < 0:
            raise
        for axis, count in enumerate(counts):
            x = take(x, from_start(begin[axis] + arange(count, dtype=dtypes.int32)), axis=axis)
        return x
    index = []
    for start, count, length in zip(starts, counts, x.shape, strict=False):
        stop = length if count == -1 else start + count
        if not 0 <= start <= stop <= length:
            raise ModelError(f"begin {starts} and size {counts} do not lie within {x.shape}.")
        index.append(slice(start, stop))
    return x[tuple(index)]


@imports("StridedSlice")
def strided(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    def item(bit: int, start: Length, stop: Length, step: Length) -> Any:
        if bit & (ellipsis_mask | new_axis_mask):
            return ... if bit & ellipsis_mask else None
        if bit & shrink_axis_mask:
            return start
        return slice(None if bit & begin_mask else start, None if bit & end_mask else stop, step)

    steps = ints(strides)
    try:
        entries = zip(ints(begin), ints(end), steps, strict=True)
    except DataNeeded:  # in the body of a loop, as for x[:, i]
        bits = [1 << i for i in range(len(steps))]
        unbounded = ellipsis_mask | new_axis_mask | begin_mask & end_mask
        picked = shrink_axis_mask & ~(ellipsis_mask | new_axis_mask)
        if not all(bit & (unbounded | picked) for bit in bits):
            raise
        pairs = zip(bits, steps, strict=True)
        x = x[tuple(slice(None) if bit & picked else item(bit, 0, 0, n) for bit, n in pairs)]
        # Entries after an ellipsis count from the last axis.
        axes = [
            i + (x.ndim - len(bits) if ellipsis_mask & bit - 1 else 0) for i, bit in enumerate(bits)
        ]
        for i in reversed(range(len(bits))):
            x = take(x, begin[i], axis=axes[i]) if bits[i] & picked else x
        return x
    return x[tuple(item(1 << i, *entry) for i, entry in enumerate(entries))]


@imports("Gather", "GatherV2")
def gathered(
    x: Tensor, indices: Tensor, axis: Tensor | None = None, *, batch_dims: int = 0
) -> Tensor:
    at = 0 if axis is None else _axis("GatherV2", axis, x)
    indices = cast(indices, dtypes.int32)
    shared = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    if not shared:
        return take(x, indices, axis=at)
    batch = x.shape[:shared]
    if shared > at or indices.shape[:shared] != batch:
        raise ModelError(
            f"x {x.shape} and indices {indices.shape} do not share {shared} axes before axis {at}."
        )
    # Each entry of the batch gets its own range of rows.
    count, length = math.prod(batch), x.shape[at]
    rows = moveaxis(x, at, shared)
    rows = reshape(rows, (count * length, *rows.shape[shared + 1 :]))
    starts = reshape(arange(count) * length, (*batch, *[1] * (indices.ndim - shared)))
    y = take(rows, within(indices, length, count * length) + starts, axis=0)
    between = range(indices.ndim, indices.ndim + at - shared)
    return moveaxis(y, tuple(between), tuple(range(shared, at))) if between else y


def _flat_indices(indices: Tensor, shape: Shape) -> tuple[Tensor, Shape]:
    """The rows that `indices` point at, and `shape` with the axes that they index made one."""
    lengths, rest = shape[: indices.shape[-1]], shape[indices.shape[-1] :]
    steps = [math.prod(lengths[i + 1 :]) for i in range(len(lengths))]
    total = math.prod(lengths)
    checked = within(indices, asarray(lengths, dtypes.int32), total)
    return reduction.sum(checked * asarray(steps, dtypes.int64), axis=-1), (total, *rest)


@imports("GatherNd")
def gather_points(x: Tensor, indices: Tensor) -> Tensor:
    rows, shape = _flat_indices(indices, x.shape)
    return take(reshape(x, shape), rows, axis=0)


def _scattered(x: Tensor, indices: Tensor, updates: Tensor, add: bool) -> Tensor:
    rows, shape = _flat_indices(indices, x.shape)
    return reshape(scatter(reshape(x, shape), rows, cast(updates, x.dtype), add=add), x.shape)


@imports("ScatterNd")
def scatter_points(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return _scattered(zeros(ints(shape), dtype=updates.dtype), indices, updates, add=True)


imports("TensorScatterUpdate")(lambda x, indices, updates: _scattered(x, indices, updates, False))


@imports("SparseToDense")
def densified(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    points = indices if indices.ndim == 2 else reshape(indices, (indices.size, 1))
    background = broadcast_to(cast(default, values.dtype), ints(shape))
    return _scattered(background, points, broadcast_to(values, len(points)), add=False)
