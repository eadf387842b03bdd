"""Matrix products and convolutions, which are one kernel: a matrix is an image of one line."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from kernelry_gpu.encoder import Encoder, Operand
from kernelry_gpu.kernels.epilogue import epilogue_arguments
from kernelry_gpu.kernels.mapping import copy_into, fill
from kernelry_gpu.kernels.table import FLOATS, Task, kernel
from kernelry_gpu.kernels.tiles import choose_tile
from kernelry_gpu.kernels.windows import geometry_arguments, geometry_fits
from kernelry_gpu.layout import DType, Shape, View, ceil_div

# Tiles are ordered so that this many bytes of input meet every panel while still in a cache.
_BAND_BYTES = 1 << 18


class Weights(NamedTuple):
    operand: Operand
    # Tells apart the ways in which one tensor can be read as matrices.
    key: Hashable
    # Of the matrices: their number, rows and columns.
    shape: Shape
    as_matrices: Callable[[View], View]


@kernel("BatchMatMul", "_FusedMatMul", dtypes=FLOATS, weights="b")
def matmul(encoder: Encoder, task: Task) -> View:
    a, b, flip_b = encoder.view(task.inputs["a"]), task.inputs["b"], task.attrs["transpose_b"]
    if task.attrs["transpose_a"]:
        flipped = a.permuted((0, 2, 1))
        a = copy_into(encoder, encoder.empty(flipped.shape, a.dtype), flipped)
    y = encoder.empty(task.output.shape, task.output.dtype)
    (batch, rows, columns), depth = y.shape, a.shape[2]
    if b.shape[0] == 1:
        batch, rows = 1, batch * rows
    axes = (0, 2, 1) if flip_b else (0, 1, 2)
    weights = Weights(b, axes, (batch, depth, columns), lambda given: given.permuted(axes))
    steps = (a.strides[0] if a.shape[0] > 1 else 0, y.strides[0], 0)
    return _multiply(encoder, task, a, weights, y, rows, _one_line(rows), steps, groups=1)


@kernel("Conv2D", "FusedConv2D", dtypes=FLOATS, accepts=geometry_fits, weights="filter")
def conv2d(encoder: Encoder, task: Task) -> View:
    x, filter, groups = encoder.view(task.inputs["x"]), task.inputs["filter"], task.attrs["groups"]
    y = encoder.empty(task.output.shape, task.output.dtype)
    rows, columns = math.prod(y.shape[:3]), y.shape[3] // groups
    shape = (groups, math.prod(filter.shape[:3]), columns)
    weights = Weights(
        filter, groups, shape, lambda given: given.restrided(shape, (columns, given.room, 1))
    )
    geometry = geometry_arguments(task, filter.shape[:2])
    if geometry[0] == geometry[1] and geometry[2:] == _one_line(rows)[2:]:
        geometry = _one_line(rows)
    steps = (filter.shape[2], columns, columns)
    return _multiply(encoder, task, x, weights, y, rows, geometry, steps, groups)


def _one_line(rows: int) -> tuple[Shape, ...]:
    return (1, rows), (1, rows), (1, 1), (1, 1), (1, 1), (0, 0)


def _multiply(
    encoder: Encoder,
    task: Task,
    x: View,
    weights: Weights,
    y: View,
    rows: int,
    geometry: tuple[Shape, ...],
    steps: Shape,
    groups: int,
) -> View:
    """`steps` lead from one matrix to the next in x, in y and in the bias."""
    count, length, columns = weights.shape
    depth = length // math.prod(geometry[2])
    tile = choose_tile(encoder, y.dtype, count, rows, columns)
    panels = encoder.rearranged(
        weights.operand,
        ("panels", weights.key, tile.columns),
        lambda encoder, given: _panels(encoder, weights.as_matrices(given), tile.columns, y.dtype),
    )
    down, across = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
    band = min(down, max(8, _BAND_BYTES // max(1, tile.rows * depth * y.dtype.itemsize)))
    aligned = x.room % 4 == 0 and steps[0] % 4 == 0
    encoder.launch(
        tile.source,
        count * down * across * tile.work_items,
        x.block,
        panels,
        *geometry,
        (rows, depth, x.room, aligned),
        (down, across, band, count * across * length * tile.columns),
        (*steps, 0) if count > 1 else (0, 0, 0, 0),
        *epilogue_arguments(encoder, task, y, tile.lanes, groups),
        group=tile.work_items,
        work=count * rows * length * columns,
    )
    return y


def _panels(encoder: Encoder, matrices: View, width: int, dtype: DType) -> View:
    """Each matrix cut into contiguous strips of `width` columns, then a column's worth of zeros.

    The zeros are what a convolution reads where its window overhangs the image.
    """
    count, length, columns = matrices.shape
    whole, rest = divmod(columns, width)
    panel = length * width
    matrix = ceil_div(columns, width) * panel
    stored = encoder.empty((count * matrix + length,), dtype, 0)
    zeros = stored if rest else stored.restrided((length,), (1,), count * matrix)
    fill(encoder, zeros, 0)
    next_matrix, next_row, next_column = matrices.strides
    strides = (next_matrix, next_column * width, next_row, next_column)
    for first, panels, filled in ((0, whole, width), (whole, 1, rest)):
        shape = (count, panels, length, filled)
        target = stored.restrided(shape, (matrix, panel, width, 1), first * panel)
        copy_into(encoder, target, matrices.restrided(shape, strides, first * strides[1]))
    return stored
