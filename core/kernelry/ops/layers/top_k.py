"""The largest or smallest entries of each row, and where they are."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import REAL, int64
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.names import NewName
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops import reduction
from kernelry.ops.arguments import integers, normalize_axis, require_bool, require_canonical
from kernelry.ops.arrangement import moveaxis, pad
from kernelry.ops.creation import arange, zeros
from kernelry.ops.indexing import scatter, take
from kernelry.ops.manipulation import reshape
from kernelry.ops.promotion import shared_dtype
from kernelry.ops.sample_data import Rng, extremes, values
from kernelry.ops.sorting import argsort, sort, take_along_axis

TOP_K = NewName("TopK")
_MIN_BLOCK = 8


def top_k(x: Any, k: Length, *, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest entries along `axis`, in falling order, and their indices.

    Of equal entries the first comes first, and NaN is above every number.
    """
    return ranked(as_tensor(TOP_K, x), k, axis, largest=True)


def ranked(x: Tensor, k: Length, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """`top_k`, or else the `k` smallest in rising order."""
    axis = normalize_axis(TOP_K, axis, x.ndim)
    attrs = {"k": _count(k, x.shape, axis), "largest": largest}
    is_last = axis == x.ndim - 1
    found: Any = dispatch(TOP_K, {"x": x if is_last else moveaxis(x, axis, -1)}, attrs)
    entries, indices = found if is_last else (moveaxis(y, -1, axis) for y in found)
    return entries, indices


def _count(k: Any, shape: Shape, axis: int) -> Length:
    counts = () if isinstance(k, list | tuple) else integers(TOP_K, "k", k)
    if len(counts) != 1 or not 0 <= counts[0] <= shape[axis]:
        raise ArgumentError(
            f"{TOP_K}: k is {k!r}, but axis {axis} of x {shape} has {shape[axis]} entries. "
            f"Use an int from 0 to {shape[axis]}."
        )
    return counts[0]


def _infer(inputs: Inputs, attrs: Attrs) -> list[Spec]:
    shape, dtype = inputs["x"].shape, shared_dtype(TOP_K, inputs, REAL)
    if not shape:
        raise ShapeError(f"{TOP_K}: a 0-d x has no row to rank. Give it an axis with x[None].")
    require_bool(TOP_K, "largest", attrs["largest"])
    require_canonical(TOP_K, "k", attrs["k"], _count(attrs["k"], shape, len(shape) - 1))
    return [Spec((*shape[:-1], attrs["k"]), each) for each in (dtype, int64)]


def _by_sorting(inputs: Inputs, attrs: Attrs) -> tuple[Tensor, ...]:
    x, k = inputs["x"], attrs["k"]
    length = x.shape[-1]
    rows = reshape(x, (math.prod(x.shape[:-1]), length))
    # A power of two, which long rows often divide into with no padding.
    block = 1 << (math.isqrt(length // max(k, 1)) * 3 // 4).bit_length()
    if attrs["largest"] and block >= _MIN_BLOCK and x.dtype.kind == "f" and x.size * k:
        found = _from_best_blocks(rows, k, block)
    else:
        found = _leaders(rows, k, attrs["largest"])
    return tuple(reshape(y, (*x.shape[:-1], k)) for y in found)


def _leaders(rows: Tensor, k: Length, largest: bool) -> tuple[Tensor, Tensor]:
    order = argsort(rows, descending=largest)[:, :k]
    return take_along_axis(rows, order), order


def _from_best_blocks(rows: Tensor, k: Length, block: Length) -> tuple[Tensor, Tensor]:
    """The winners all lie in the `k` blocks with the largest maxima, so only those are sorted."""
    if missing := -rows.shape[1] % block:
        rows = pad(rows, [(0, 0), (0, missing)], constant_values=-math.inf)
    blocks, per_row = reshape(rows, (-1, block)), rows.shape[1] // block
    maxima = reshape(reduction.max(blocks, axis=1), (-1, per_row))
    best = sort(argsort(maxima, descending=True)[:, :k])
    candidates = take(blocks, best + arange(len(rows))[:, None] * per_row, axis=0)
    entries, places = _leaders(reshape(candidates, (len(rows), -1)), k, largest=True)
    return entries, take_along_axis(best, places // block) * block + places % block


def _grad(dy: Any, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    x = inputs["x"]
    starts = reshape(arange(math.prod(x.shape[:-1])) * x.shape[-1], (*x.shape[:-1], 1))
    dx = scatter(zeros(x.size, dtype=x.dtype), starts + outputs[1], dy[0])
    return {"x": reshape(dx, x.shape)}


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    sizes = (((7,), 7), ((2, 3, 19), 4), ((3, 1003), 5), ((5, 9), 1), ((2, 5), 0), ((0, 4), 2))
    for (shape, k), largest in product(sizes, (True, False)):
        yield {"x": values(rng, shape)}, {"k": k, "largest": largest}
    for largest in (True, False):
        yield {"x": extremes(rng, (4, 23))}, {"k": 21, "largest": largest}
        yield {"x": extremes(rng, (2, 517))}, {"k": 3, "largest": largest}
        yield {"x": values(rng, (3, 67), np.int32)}, {"k": 9, "largest": largest}
    yield {"x": values(rng, (4, 5), np.float64)}, {"k": 2}


register_op(
    TOP_K,
    ("x",),
    {"k": 1, "largest": True},
    infer=_infer,
    grad=_grad,
    decompositions=[Decomposition(_by_sorting, needs=("ArgSort", "Sort", "Max", "GatherV2"))],
    samples=_samples,
    doc="Along the last axis, the k largest in falling order (or smallest, rising) and their int64 "
    "indices. Of equal entries the first comes first; NaN is above every number.",
    layer=True,
)
