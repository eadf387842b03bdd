"""Reading and writing elements at computed places."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelry.engine.data.dims import fixed_range
from kernelry.engine.data.dtypes import int64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.operands import Ints, ints, per_axis, wide
from kernelry.formats.onnx.registry import imports
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.arrangement import moveaxis, unstack
from kernelry.ops.creation import arange, asarray, astype, numbered, ones, zeros
from kernelry.ops.elementwise import maximum, minimum, multiply, where
from kernelry.ops.indexing import scatter, take
from kernelry.ops.layers.cache import update_cache
from kernelry.ops.manipulation import broadcast_to, concat, expand_dims, reshape
from kernelry.ops.sorting import argsort, take_along_axis

_COMBINERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mul": multiply,
    "max": maximum,
    "min": minimum,
}
_REDUCTIONS = {"reduction": ("none", "add", "mean", *_COMBINERS)}


@imports("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis("GatherElements", axis, x.ndim)
    lengths = (*indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :])
    if len(lengths) != x.ndim or any(n > m for n, m in zip(lengths, x.shape, strict=True)):
        raise ModelError(f"indices {indices.shape} do not lie within x {x.shape}.")
    x = x if lengths == x.shape else x[tuple(map(slice, lengths))]
    return take_along_axis(x, indices, axis=axis)


@imports("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if indices.shape[-1] > x.ndim:
        raise ModelError(f"indices {indices.shape} name more axes than x {x.shape} has.")
    places = indices.shape[:-1]
    if not batch_dims + indices.shape[-1]:
        return broadcast_to(x, places + x.shape)
    batches = [
        numbered((n, *[1] * (len(places) - 1 - i))) for i, n in enumerate(places[:batch_dims])
    ]
    return x[(*batches, *unstack(indices, axis=-1))]


def _scatter_rows(x: Tensor, rows: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`x` and `updates` are matrices, and `rows` a vector of non-negative indices."""
    if reduction in ("none", "add") or not rows.size:
        return scatter(x, rows, updates, add=reduction == "add")
    if reduction == "mean":
        counts = scatter(ones(len(x), dtype=int64), rows, ones(len(rows), dtype=int64), add=True)
        if x.dtype.kind == "f":
            total = scatter(wide(x), rows, wide(updates), add=True)
            return astype(total / astype(counts[:, None], total.dtype), x.dtype)
        # Quotients and remainders apart, since a sum may overflow where its mean does not.
        kind = x.dtype if x.dtype.itemsize == 8 else int64
        own, new, n = astype(x, kind), astype(updates, kind), astype(counts[:, None], kind)
        shares = take(n, rows, axis=0)
        whole = scatter(own // n, rows, new // shares, add=True)
        return astype(whole + scatter(own % n, rows, new % shares, add=True) // n, x.dtype)
    # Sorted, the updates to one row are neighbours. By doubling, the last of them takes in all.
    combine, order = _COMBINERS[reduction], argsort(rows)
    rows, updates = take(rows, order), take(updates, order, axis=0)
    for shift in (1 << n for n in range((len(rows) - 1).bit_length())):
        same, later = (rows[shift:] == rows[:-shift])[:, None], updates[shift:]
        # Chosen first: a product with another row's infinity, though dropped, spoils the gradient.
        earlier = where(same, updates[:-shift], 1 if reduction == "mul" else later)
        updates = concat([updates[:shift], combine(earlier, later)])
    return scatter(x, rows, combine(take(x, rows, axis=0), updates))


def _scatter_at(x: Tensor, axes: int, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`places` count through the first `axes` axes of `x`."""
    expected, width = places.shape + x.shape[axes:], math.prod(x.shape[axes:])
    if updates.shape != expected:
        raise ModelError(f"updates has shape {updates.shape}, but the indices need {expected}.")
    rows, new = reshape(x, (math.prod(x.shape[:axes]), width)), (places.size, width)
    y = _scatter_rows(rows, reshape(places, places.size), reshape(updates, new), reduction)
    return reshape(y, x.shape)


@imports("Scatter")
@imports("ScatterElements", only=_REDUCTIONS)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    places = gather_elements(numbered(x.shape), indices, axis=axis)
    return _scatter_at(x, x.ndim, places, updates, reduction)


@imports("ScatterND", only=_REDUCTIONS)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    axes = indices.shape[-1]
    return _scatter_at(x, axes, gather_nd(numbered(x.shape[:axes]), indices), updates, reduction)


@imports("TensorScatter", only={"mode": ("linear", "circular")})
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    if mode == "linear":
        return update_cache(
            cache, update, starts, axis=normalize_axis("TensorScatter", axis, cache.ndim)
        )
    rows, new = moveaxis(cache, axis, 1), moveaxis(update, axis, 1)
    starts = zeros(len(cache), dtype=int64) if starts is None else starts
    steps = (starts[:, None] + arange(new.shape[1])) % rows.shape[1]
    places = take_along_axis(numbered(rows.shape[:2]), steps, axis=1)
    return moveaxis(_scatter_at(rows, 2, places, new, "none"), 1, axis)


@imports("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = x.ndim - 2
    strides, pads = per_axis("strides", strides, rank, 1), per_axis("pads", pads, 2 * rank, 0)
    lengths = [
        (n - 1) * strides[i] + kernel_shape[i] - sum(pads[i::rank])
        for i, n in enumerate(x.shape[2:])
    ]
    shape = [*x.shape[:2], *lengths] if output_shape is None else ints(output_shape)
    return reshape(scatter(zeros(math.prod(shape), dtype=x.dtype), indices, x), shape)


@imports("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    image, block = ints(image_shape), ints(block_shape)
    rank, size = len(image), math.prod(image)
    strides, pads = per_axis("strides", strides, rank, 1), per_axis("pads", pads, 2 * rank, 0)
    dilations = per_axis("dilations", dilations, rank, 1)
    # The padding all goes to one spare place at the end.
    widths = [pads[i::rank] for i in range(rank)]
    numbers = np.pad(fixed_range(size).reshape(image), widths, constant_values=size)
    extents: list[Any] = [(n - 1) * d + 1 for n, d in zip(block, dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(numbers, extents)
    places = windows[tuple(slice(None, None, step) for step in (*strides, *dilations))]
    cells = asarray(places.reshape(-1, math.prod(block)).T)
    columns = reshape(x, (len(x), x.shape[1] // len(cells), *cells.shape))
    y = scatter(zeros((*columns.shape[:2], size + 1), dtype=x.dtype), cells, columns, 2, add=True)
    return reshape(y[..., :size], (*y.shape[:2], *image))


@imports("OneHot")
def one_hot_from_zero(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    """A negative index is of no class."""
    (classes,), chosen = map(int, ints(depth)), expand_dims(astype(indices, int64), -1)
    return moveaxis(where(chosen == arange(classes), values[1], values[0]), -1, axis)


@imports("OneHot", since=11)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    (classes,), chosen = map(int, ints(depth)), astype(indices, int64)
    return one_hot_from_zero(where(chosen < 0, chosen + classes, chosen), depth, values, axis=axis)


@imports("ReverseSequence", only={"batch_axis": (0, 1), "time_axis": (0, 1)})
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if batch_axis == time_axis:
        raise ModelError(f"batch_axis and time_axis are both {time_axis}. Make one 0 and one 1.")
    times = arange(x.shape[time_axis])[:, None]
    sources = where(times < lengths, lengths - 1 - times, times)
    y = moveaxis(x, time_axis, 0)[sources, arange(x.shape[batch_axis])]
    return moveaxis(y, 0, time_axis)
