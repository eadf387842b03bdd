"""Operators that interpolate an image at computed coordinates."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import int64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import count_steps
from kernelry.formats.onnx.importers.operands import ints, wide
from kernelry.formats.onnx.importers.resizing import cubic_far, cubic_near
from kernelry.formats.onnx.registry import imports
from kernelry.ops import reduction
from kernelry.ops.arrangement import matrix_transpose, meshgrid, moveaxis, stack
from kernelry.ops.creation import arange, astype, ones_like
from kernelry.ops.elementwise import abs, clip, floor, maximum, where
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import reshape
from kernelry.ops.matmul import matmul
from kernelry.ops.rounding import ceil, isnan, round

# Along one axis: the whole coordinates of each neighbour, and its weight.
Taps: TypeAlias = list[tuple[Tensor, Tensor]]
_GRID_MODES = {
    "mode": ("nearest", "linear", "bilinear", "cubic", "bicubic"),
    "padding_mode": ("zeros", "border", "reflection"),
}
_ROI_MODES = {
    "mode": ("avg", "max"),
    "coordinate_transformation_mode": ("half_pixel", "output_half_pixel"),
}
# RoiAlign takes an axis's samples in so many turns at most, several at once if need be.
_MOST_TURNS = 12


def _taps(at: Tensor, mode: str) -> Taps:
    if mode == "nearest":
        return [(round(at), ones_like(at))]
    left = floor(at)
    if "linear" in mode:
        return [(left, 1 - (at - left)), (left + 1, at - left)]
    # Each by its own piece of the kernel: clipping to the pieces loses the slope where they meet.
    t, pieces = at - left, (cubic_far, cubic_near, cubic_near, cubic_far)
    distances = (1 + t, t, 1 - t, 2 - t)
    return [(left + (i - 1), pieces[i](distances[i], -0.75)) for i in range(4)]


def _terms(x: Tensor, images: Any, axes: Sequence[Taps]) -> Iterator[Tensor]:
    """Each neighbour's weighted pixels, channels last. Those outside the image are zero."""
    rows = reshape(moveaxis(x, 1, -1), (len(x) * math.prod(x.shape[2:]), x.shape[1]))
    for taps in product(*axes):
        place, weights, real = images, [], []
        for (at, weight), length in zip(taps, x.shape[2:], strict=True):
            inside = clip(where(isnan(at), 0, at), 0, length - 1)
            place = astype(inside, int64) + place * length
            weights.append(weight)
            real.append(inside == at)
        # Chosen, and not given the weight 0, since the nearest real pixel may be infinite.
        pixels = where(reduce(operator.and_, real)[..., None], take(rows, place, axis=0), 0)
        yield pixels * reduce(operator.mul, weights)[..., None]


@imports("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    """Not by the standard's function, which fails for a batch of 1 and divides by 0 for a row."""
    lengths, y = ints(size)[2:], wide(theta)
    rank = len(lengths)
    if theta.shape[1:] != (rank, rank + 1):
        raise ModelError(
            f"theta {theta.shape} does not fit size {ints(size)}. "
            f"Give it the shape (batch, {rank}, {rank + 1})."
        )

    def line(n: Length) -> Tensor:
        steps = 2 * arange(n, dtype=y.dtype)
        return steps / max(n - 1, 1) - 1 if align_corners else (steps + 1) / max(n, 1) - 1

    lines = meshgrid(*map(line, lengths), indexing="ij")
    points = reshape(stack([*lines[::-1], ones_like(lines[0])], axis=-1), (-1, rank + 1))
    grid = matmul(points, matrix_transpose(y))
    return astype(reshape(grid, (len(theta), *lengths, rank)), theta.dtype)


@imports("GridSample", only=_GRID_MODES)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    if grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), x.ndim - 2):
        raise ModelError(f"grid {grid.shape} does not fit x {x.shape}.")

    def folded(at: Tensor, length: Length) -> Tensor:
        span, low = (length - 1, 0.0) if align_corners else (length, -0.5)
        if padding_mode == "reflection" and span:
            at = span - abs((at - low) % (2 * span) - span) + low
        return at if padding_mode == "zeros" else clip(at, 0, length - 1)

    axes = []
    for i, length in enumerate(x.shape[2:]):
        unit = wide(grid[..., -1 - i]) + 1
        at = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        if padding_mode != "reflection":  # no tap reaches in from further, and inf has no weights
            at = clip(at, -3, length + 2)
        taps = _taps(at if "cubic" in mode else folded(at, length), mode)
        axes.append([(folded(place, length), weight) for place, weight in taps])
    count_steps(math.prod(map(len, axes)))
    images = np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 2))
    return astype(moveaxis(reduce(operator.add, _terms(x, images, axes)), -1, 1), x.dtype)


def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    centered = coordinate_transformation_mode == "half_pixel"
    corners = wide(rois)[:, :, None, None] * spatial_scale - 0.5 * centered
    lines, counts, neighbours = [], [], 1
    for column, bins in ((1, np.arange(output_height)[:, None]), (0, np.arange(output_width))):
        start, length = corners[:, column], x.shape[3 - column]
        size = corners[:, column + 2] - start
        size = (size if centered else maximum(size, 1)) / len(bins)
        count = ones_like(size) * sampling_ratio if sampling_ratio > 0 else maximum(ceil(size), 0)
        most = sampling_ratio or (int(reduction.max(count)) if count.size else 0)
        neighbours *= 2 * max(most, 1)
        count_steps(neighbours)
        counts.append(maximum(count, 1))
        # Every region takes as many samples as the largest, and gives its spare ones no weight.
        samples, together = [], max(-(-most // _MOST_TURNS), 1)
        for first in range(0, max(most, 1), together):
            i = arange(first, first + together, dtype=size.dtype).reshape(-1, *[1] * (3 + column))
            at = start + size * bins.astype(size.dtype) + size * (i + 0.5) / counts[-1]
            seen = (count > i) & (at >= -1) & (at <= length)
            taps = _taps(clip(at, 0, length - 1), "linear")
            samples.append((counts[-1] > i, [(where(seen, place, -1), w) for place, w in taps]))
        lines.append(samples)
    terms = (
        term if mode == "avg" else where((in_rows & in_columns)[..., None], term, -math.inf)
        for (in_rows, rows), (in_columns, columns) in product(*lines)
        for term in _terms(x, images[:, None, None], [rows, columns])
    )
    y = reduce(operator.add if mode == "avg" else maximum, terms)
    y = (reduction.sum if mode == "avg" else reduction.max)(y, axis=(0, 1))
    y = y / (counts[0] * counts[1])[..., None] if mode == "avg" else y
    return astype(moveaxis(y, -1, 1), x.dtype)


_FIRST_ROI_ALIGN = partial(roi_align, coordinate_transformation_mode="output_half_pixel")
imports("RoiAlign", since=10, only=_ROI_MODES)(_FIRST_ROI_ALIGN)
imports("RoiAlign", since=16, only=_ROI_MODES)(roi_align)
