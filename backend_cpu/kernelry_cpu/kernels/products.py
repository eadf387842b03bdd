"""Matrix products and convolutions, as launches of the register tile."""

import math
from functools import partial
from typing import Any

import numpy as np

from kernelry.graph import Node, Value
from kernelry_cpu.aligned import aligned_empty
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.formulas import Finish
from kernelry_cpu.kernels.gemm import MAX_WINDOW_ROWS, Gemm
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.views import Shape, View
from kernelry_cpu.simd.targets import Target, Tile

# In floats. Weights up to the first size stay in the second-level cache while rows stream by, in
# blocks of the second size; larger ones are streamed past blocks of rows of the third.
_RESIDENT_WEIGHTS = 96 << 10
_SMALL_ROW_BLOCK = 8 << 10
_LARGE_ROW_BLOCK = 96 << 10
# With fewer input channels, padding the image once beats looking for it at every tap.
_FEW_CHANNELS = 8


def matmul(program: Program, node: Node, finish: Finish) -> None:
    a = program[node.inputs["a"]]
    a = a.transposed((0, 2, 1)) if node.attrs["transpose_a"] else a
    a = a if a.strides[2] == 1 else elementwise.dense(program, a)
    batch, rows, columns = node.output.shape
    b = node.inputs["b"]
    if b.shape[0] == 1 and (stacked := a.reshaped((1, batch * rows, a.shape[2]))):
        a, batch, rows = stacked, 1, batch * rows
    a = a.broadcast((batch, *a.shape[1:]))
    perm = (0, 2, 1) if node.attrs["transpose_b"] else (0, 1, 2)
    _multiply(
        program,
        node,
        finish,
        (b, b.shape, perm),
        (batch, rows, a.shape[2]),
        "strided",
        a=a,
        a_batch=a.strides[0],
        a_row=a.strides[1],
        out_batch=rows * columns,
        out_row=columns,
        channel_batch=0,
    )


def conv2d(program: Program, node: Node, finish: Finish) -> None:
    x, filter, attrs = program[node.inputs["x"]], node.inputs["filter"], node.attrs
    height, width, depth, outputs = filter.shape
    groups, padding, dilations = attrs["groups"], attrs["padding"], attrs["dilations"]
    # Then a line of the window is contiguous in the image, and counts as one tap.
    joinable = groups == 1 and dilations[1] == 1
    if joinable and depth <= _FEW_CHANNELS and any(map(any, padding)):
        x, padding = elementwise.padded(program, x, ((0, 0), *padding, (0, 0)), 0), ((0, 0),) * 2
    x = elementwise.dense(program, x)
    is_padded, out_size = any(map(any, padding)), node.output.shape[1:3]
    joined = joinable and not is_padded
    window: dict[str, Any] = {
        "depth": depth * width if joined else depth,
        "window_width": 1 if joined else width * dilations[1],
        "size": x.shape[1:3],
        "out_size": out_size,
        "strides": attrs["strides"],
        "dilations": dilations,
        "padding": (padding[0][0], padding[1][0]),
    }
    if is_padded:
        rows, window["zeros"] = "padded window", program.filled(0, (depth,))
    elif (height, width) == (1, 1) and out_size == x.shape[1:3]:
        rows, window = "strided", {}
    else:
        rows = "window"
    _multiply(
        program,
        node,
        finish,
        (filter, (height * width * depth, groups, outputs // groups), (1, 0, 2)),
        (groups, math.prod(node.output.shape[:3]), depth * math.prod(attrs["strides"])),
        rows,
        a=x,
        a_batch=depth,
        a_row=x.shape[3],
        out_batch=outputs // groups,
        out_row=outputs,
        channel_batch=outputs // groups,
        **window,
    )


def bias_of(program: Program, node: Node) -> View:
    if "bias" in node.inputs:
        return elementwise.dense(program, program[node.inputs["bias"]])
    return program.filled(0, node.output.shape[-1:])


# A value, and the shape and permutation that make it [batch, depth, columns].
Matrices = tuple[Value, Shape, Shape]


def _multiply(
    program: Program,
    node: Node,
    finish: Finish,
    matrices: Matrices,
    left: tuple[int, int, int],
    rows_by: str,
    **arguments: Any,
) -> None:
    """`left` is the batch, the rows, and how many new floats of `a` a row brings in."""
    target, (batch, rows, row_floats) = program.target, left
    b_batch, depth, columns = (matrices[1][axis] for axis in matrices[2])
    tile = _choose_tile(target, rows, columns)
    width = tile.vectors * target.lanes
    panels = _packed(program, matrices, width)
    cost = batch * rows * depth * columns
    most_rows = rows if rows_by == "strided" else MAX_WINDOW_ROWS
    jobs = ceil_div(program.wanted_jobs(cost), batch)
    if depth * columns <= _RESIDENT_WEIGHTS:
        most_rows = min(most_rows, max(_SMALL_ROW_BLOCK // row_floats, 8 * tile.rows))
        job_rows = even_share(rows, min(most_rows, ceil_div(rows, jobs)), tile.rows)
    else:
        most_rows = min(most_rows, max(_LARGE_ROW_BLOCK // row_floats, 8 * tile.rows))
        shares = ceil_div(jobs, 2 * panels.shape[1])
        job_rows = even_share(rows, min(most_rows, ceil_div(rows, shares)), tile.rows)
    row_blocks = ceil_div(rows, job_rows)
    job_columns = even_share(columns, ceil_div(columns, ceil_div(jobs, row_blocks)), width)
    panel_blocks = ceil_div(columns, job_columns)
    unroll = target.unroll if arguments.get("depth", depth) % target.unroll == 0 else 1
    program.launch(
        Gemm(tile, finish.tail, unroll, columns % width != 0, rows_by),
        batch * row_blocks * panel_blocks,
        cost + batch * depth * columns * elementwise.MOVE_COST,
        b=panels,
        b_batch=panels.strides[0] if b_batch > 1 else 0,
        bias=bias_of(program, node),
        out=finish.out,
        tail=finish.operands,
        row_count=rows,
        columns=columns,
        total_depth=depth,
        job_rows=job_rows,
        job_columns=job_columns,
        row_blocks=row_blocks,
        panel_blocks=panel_blocks,
        **arguments,
    )


def _choose_tile(target: Target, rows: int, columns: int) -> Tile:
    """The width depends on the columns alone, so that all input shapes share packed weights."""

    def time(tile: Tile) -> float:
        # The loads of a step slow its multiply-adds a little.
        return tile.rows * tile.vectors + (tile.rows + tile.vectors) / 4

    def panel_time(tile: Tile) -> float:
        return ceil_div(columns, tile.vectors * target.lanes) * time(tile) / tile.rows

    tallest = min(target.tiles, key=panel_time)
    # Few heights, since each is compiled; the shorter ones waste less on few rows.
    heights = (tallest.rows, tallest.rows * 5 // 6, 1)
    options = [Tile(height, tallest.vectors) for height in heights]
    return min(options, key=lambda tile: ceil_div(rows, tile.rows) * max(time(tile), 10))


def _packed(program: Program, matrices: Matrices, width: int) -> View:
    """[batch, panels, depth, width]. What lies past the last column never reaches a result."""
    value, shape, perm = matrices
    batch, depth, columns = (shape[axis] for axis in perm)
    packed_shape = (batch, ceil_div(columns, width), depth, width)
    if program.is_weight(value):
        convert = partial(_pack_array, shape, perm, packed_shape)
        return program.laid_out(value, packed_shape, ("panels", shape, perm, width), convert)
    source = elementwise.reshaped(program, program[value], shape).transposed(perm)
    panels, (whole, rest) = program.new(packed_shape), divmod(columns, width)
    by_row = panels.transposed((0, 2, 1, 3))
    for start, count, used in ((0, whole, width), (whole, min(rest, 1), rest)):
        part = source.along(2, start * width, count * used)
        into = by_row.along(2, start, count).along(3, 0, used)
        elementwise.copy(program, into, elementwise.reshaped(program, part, into.shape))
    # Zeros, since what the arena held before may be denormal, which is slow.
    spare = by_row.along(2, whole, min(rest, 1)).along(3, rest, width - rest)
    elementwise.copy(program, spare, program.filled(0))
    return panels


def _pack_array(shape: Shape, perm: Shape, packed_shape: Shape, array: Array) -> Array:
    source, panels = array.reshape(shape).transpose(perm), aligned_empty(packed_shape)
    batch, _, depth, width = packed_shape
    whole, rest = divmod(source.shape[2], width)
    split = source[..., : whole * width].reshape(batch, depth, whole, width)
    np.copyto(panels[:, :whole], split.transpose(0, 2, 1, 3))
    if rest:
        panels[:, whole, :, :rest], panels[:, whole, :, rest:] = source[..., -rest:], 0
    return panels
