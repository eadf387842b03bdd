"""Pooling, over any number of spatial axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.norms import powers, root
from kernelry.formats.onnx.importers.operands import Ints, wide
from kernelry.formats.onnx.importers.windows import (
    AUTO_PAD,
    Axis,
    from_nhwc,
    geometry_of,
    to_nhwc,
    window_axes,
)
from kernelry.formats.onnx.registry import imports
from kernelry.ops import reduction
from kernelry.ops.creation import asarray, astype
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import pad, pad_along, reshape
from kernelry.ops.pooling import avg_pool, max_pool


def window_of(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> tuple[list[Axis], int]:
    return window_axes(x.shape, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode


def _pool(
    function: Callable[..., Tensor], x: Tensor, axes: list[Axis], ceil: int, count_padding: int = 0
) -> Tensor:
    if len(axes) > 2:  # a maximum over a box can be taken one axis at a time
        (batch, channels, depth), rest = x.shape[:3], x.shape[3:]
        lines = reshape(x, (batch, channels, depth, math.prod(rest)))
        y = _pool(function, lines, [axes[0], Axis(lines.shape[3])], ceil)
        planes = reshape(y, (batch, channels * y.shape[2], *rest))
        planes = _pool(function, planes, axes[1:], ceil)
        return reshape(planes, y.shape[:3] + planes.shape[2:])
    images, geometry = to_nhwc(x), geometry_of(axes)
    padding = geometry.pop("padding")
    if count_padding and any(map(any, padding)):
        images, padding = pad(images, [(0, 0), *padding, (0, 0)]), [(0, 0), (0, 0)]
    if ceil:
        padding = [(a, b + axis.overhang) for (a, b), axis in zip(padding, axes, strict=True)]
    y = function(images, [axis.window for axis in axes], padding=padding, **geometry)
    return from_nhwc(y, x.ndim)


def _maximum_places(x: Tensor, axes: list[Axis], ceil: int, column_major: int) -> Tensor:
    """Where in the flattened `x` each window has its first maximum."""
    lengths, lines = [axis.length for axis in axes], []
    for axis in axes:
        # A cell in the padding repeats the window's first real one.
        cells = axis.cells(ceil)
        real = (cells >= 0) & (cells < axis.length)
        first = np.take_along_axis(cells, real.argmax(axis=0)[None], axis=0)
        lines.append(np.where(real, cells, first).clip(0, axis.length - 1))
    size, rank = math.prod(lengths), len(axes)
    grids = [
        np.expand_dims(line, [j for j in range(2 * rank) if j % rank != i])
        for i, line in enumerate(lines)
    ]
    taps = math.prod(axis.window for axis in axes)
    read, reported = (
        np.ravel_multi_index(tuple(grids), lengths, order=order).reshape(taps, -1)
        for order in ("C", "F" if column_major else "C")
    )
    images, outputs = math.prod(x.shape[:2]), read.shape[1]
    winners = reduction.argmax(take(reshape(x, (images, size)), read, axis=1), axis=1)
    places = take(reported, winners * outputs + np.arange(outputs))
    return places + np.arange(images)[:, None] * size


@imports("MaxPool", like=window_of, only=AUTO_PAD, max_outputs=2)
def maximum_pool(
    x: Tensor, *, output_count: int, storage_order: int = 0, **attrs: Any
) -> list[Tensor]:
    axes, ceil = window_of(x, **attrs)
    y = _pool(max_pool, x, axes, ceil)
    if output_count == 1:
        return [y]
    return [y, reshape(_maximum_places(x, axes, ceil, storage_order), y.shape)]


@imports("AveragePool", like=window_of, only=AUTO_PAD)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **attrs: Any) -> Tensor:
    axes, ceil = window_of(x, **attrs)
    # Without dilation, exporters mean what PyTorch does: the overhang is not counted.
    if ceil and count_include_pad and any(a.dilation > 1 and a.overhang > 0 for a in axes):
        raise ModelError(
            "a dilated window overhangs the padding, and onnx and ONNX Runtime disagree on whether "
            "count_include_pad counts those cells. Clear it or ceil_mode, and pad explicitly."
        )
    if len(axes) > 2:
        return _box_means(x, axes, ceil, count_include_pad)
    return _pool(avg_pool, x, axes, ceil, count_include_pad)


def _box_means(x: Tensor, axes: list[Axis], ceil: int, count_padding: int) -> Tensor:
    """Sums one axis at a time, and one division: a mean of rounded means would not be exact."""
    y, counts = wide(x), np.ones(())
    for place, axis in enumerate(axes, 2):
        y = reduction.sum(_written_out(y, place, axis, ceil), axis=place)
        before, after = axis.padding if count_padding else (0, 0)
        cells = axis.cells(ceil)
        counted = ((cells >= -before) & (cells < axis.length + after)).sum(axis=0)
        counts = counts[..., None] * counted
    if not counts.all():
        raise ModelError(f"a window over x {x.shape} holds only padding. Use smaller pads.")
    return astype(y / asarray(counts, y.dtype), x.dtype)


def _written_out(x: Tensor, place: int, axis: Axis, ceil: int) -> Tensor:
    """Axis `place` becomes two, [window, outputs]. The padding is zero."""
    cells = axis.cells(ceil)
    if not cells.size:
        raise ModelError(
            f"a window of {axis.window} cells does not fit an axis of {axis.length}. "
            "Use a smaller kernel_shape, or more padding."
        )
    cells = np.where((cells >= 0) & (cells < axis.length), cells, axis.length)
    return take(pad_along(x, place, 0, 1), cells, axis=place)


@imports("LpPool", since=2, like=window_of, only=AUTO_PAD)
def lp_pool(x: Tensor, *, p: int = 2, **attrs: Any) -> Tensor:
    def total(images: Tensor, window: Ints, padding: Any, **geometry: Any) -> Tensor:
        padded = pad(images, [(0, 0), *padding, (0, 0)])
        return avg_pool(padded, window, **geometry) * math.prod(window)

    return astype(root(_pool(total, powers(wide(x), p), *window_of(x, **attrs)), p), x.dtype)
