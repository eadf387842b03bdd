"""Matrix products and convolutions, as launches of the register tile."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from kernelry.graph import Node
from kernelry_cpu.kernels import dots, elementwise, streaming
from kernelry_cpu.kernels.formulas import Finish, Tail
from kernelry_cpu.kernels.gemm import FEW_ROWS, MAX_WINDOW_ROWS, RESIDENT_WEIGHTS, Gemm
from kernelry_cpu.kernels.packing import Matrices, packed
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.views import View
from kernelry_cpu.simd.targets import Target, Tile

# Sizes in floats. Rows stream past resident weights in blocks of this size.
_SMALL_ROW_BLOCK = 8 << 10
# Larger weights stream past blocks of rows that fill this part of the second-level cache,
_LARGE_ROW_BLOCK = 3 / 8
# in panels of at most this size: the cache holds one while the next arrives.
_LARGEST_PANEL = 80 << 10
# A panel of this size stays in the first-level cache.
_SMALL_PANEL = 4 << 10
# With fewer input channels, padding the image once beats looking for it at every tap.
_FEW_CHANNELS = 8


@dataclass
class Rows:
    """The left-hand side of a product, and where each row's results go."""

    start: View
    batch: int
    count: int
    # How many floats a row brings into the cache, as a multiple of the depth.
    footprint: int = 1
    found_by: str = "strided"
    # How many neighbouring taps of a window are read as one.
    joined_taps: int = 1
    arguments: dict[str, Any] = field(default_factory=dict)


def matmul(program: Program, node: Node, finish: Finish) -> None:
    a, b = program[node.inputs["a"]], node.inputs["b"]
    a = a.transposed((0, 2, 1)) if node.attrs["transpose_a"] else a
    a = a if a.strides[2] == 1 else elementwise.dense(program, a)
    (batch, count, columns), depth = node.output.shape, a.shape[2]
    if b.shape[0] == 1 and (stacked := a.reshaped((1, batch * count, depth))):
        a, batch, count = stacked, 1, batch * count
    a = a.broadcast((batch, count, depth))
    if not program.is_weight(b):
        right = program[b].transposed((0, 2, 1)) if node.attrs["transpose_b"] else program[b]
        if streaming.suits(count, right):
            streaming.multiply(program, a, right, bias_of(program, node), finish)
            return
    strides = {"a_batch": a.strides[0], "a_row": a.strides[1], "channel_batch": 0}
    strides |= {"out_batch": count * columns, "out_row": columns}
    tile = choose_tile(program.target, count, columns)
    if node.attrs["transpose_b"]:
        matrices = Matrices(b, (b.shape[0], 1, columns, depth), (0, 1, 3, 2))
    else:
        matrices = Matrices(b, (b.shape[0], 1, depth, columns), (0, 1, 2, 3))
    _in_parts(program, Rows(a, batch, count, arguments=strides), matrices, tile, node, finish)


def conv2d(program: Program, node: Node, finish: Finish) -> None:
    x, filter, attrs = program[node.inputs["x"]], node.inputs["filter"], node.attrs
    height, width, depth, outputs = filter.shape
    groups, padding, dilations = attrs["groups"], attrs["padding"], attrs["dilations"]
    count, out_size = math.prod(node.output.shape[:3]), node.output.shape[1:3]
    columns = outputs // groups
    tile = choose_tile(program.target, count, columns)
    panel_width = tile.vectors * program.target.lanes
    in_one_part = _part_depth(program.target, panel_width, height * width, depth) >= depth
    # Then a line of the window is contiguous in the image, and counts as one tap.
    joinable = in_one_part and groups == dilations[1] == 1
    if joinable and depth <= _FEW_CHANNELS and any(map(any, padding)):
        x, padding = elementwise.padded(program, x, ((0, 0), *padding, (0, 0)), 0), ((0, 0),) * 2
    is_padded = any(map(any, padding))
    joined = joinable and not is_padded and width > 1
    x = (elementwise.dense if joined else elementwise.in_even_rows)(program, x)
    strides = {"a_batch": depth, "a_row": x.shape[3] + x.row_gap, "out_row": outputs}
    strides |= {"out_batch": columns, "channel_batch": columns}
    rows = Rows(x, groups, count, arguments=strides)
    if is_padded or (height, width) != (1, 1) or out_size != x.shape[1:3]:
        rows.found_by = "padded window" if is_padded else "window"
        rows.joined_taps = width if joined else 1
        rows.footprint = math.prod(map(min, attrs["strides"], (height, width)))
        rows.arguments |= {
            "window_width": 1 if joined else width * dilations[1],
            "size": x.shape[1:3],
            "out_size": out_size,
            "strides": attrs["strides"],
            "dilations": dilations,
            "padding": (padding[0][0], padding[1][0]),
            "zeros": program.filled(0, (depth,)),
        }
    shape = (height * width, depth, groups, columns)
    _in_parts(program, rows, Matrices(filter, shape, (2, 0, 1, 3)), tile, node, finish)


def bias_of(program: Program, node: Node) -> View:
    if "bias" in node.inputs:
        return elementwise.dense(program, program[node.inputs["bias"]])
    return program.filled(0, node.output.shape[-1:])


def choose_tile(target: Target, rows: int, columns: int) -> Tile:
    """The width depends on the columns alone, so that all input shapes share packed weights."""
    tallest = _tallest_tile(target, columns)
    # Few heights, since each is compiled.
    return Tile(FEW_ROWS, tallest.vectors) if rows <= FEW_ROWS else tallest


@lru_cache(maxsize=1024)
def _tallest_tile(target: Target, columns: int) -> Tile:
    def time(tile: Tile) -> float:
        # Loads slow the multiply-adds a little, or else set the pace themselves.
        loads = tile.rows + tile.vectors
        step = max(tile.rows * tile.vectors + loads / 16, loads * 1.1)
        return ceil_div(columns, tile.vectors * target.lanes) * step / tile.rows

    return min(target.tiles, key=time)


def lead_for(target: Target, panel_size: int) -> int:
    return target.panel_lead if panel_size > _SMALL_PANEL else 0


def _suits_dots(target: Target, depth: int, columns: int) -> bool:
    """Whether vectors along a tap's depth waste less than vectors along the columns."""
    return columns * (ceil_div(depth, target.lanes) + 4) < depth


def _part_depth(target: Target, width: int, taps: int, depth: int) -> int:
    """Parts of this depth have panels that fit the cache, and sums short enough to be accurate."""
    most = _LARGEST_PANEL // (taps * max(width, target.lanes))
    return depth if depth <= most else even_share(depth, most, target.lanes)


def _in_parts(
    program: Program, rows: Rows, matrices: Matrices, tile: Tile, node: Node, finish: Finish
) -> None:
    """One step for each part of the depth, which adds to the result of the part before."""
    _, taps, depth, columns = (matrices.shape[axis] for axis in matrices.perm)
    width = tile.vectors * program.target.lanes
    part_depth = _part_depth(program.target, width, taps, depth)
    if _suits_dots(program.target, part_depth * rows.joined_taps, columns):
        tile, width = dots.TILE, 1
    bias, so_far = bias_of(program, node), None
    for panels in packed(program, matrices, width, part_depth):
        depth -= panels.shape[3]
        stage = Finish(program.new(finish.out.shape), Tail(), []) if depth else finish
        _multiply(program, rows, panels, columns, tile, bias, stage.after_adding(so_far))
        rows.start = rows.start._replace(offset=rows.start.offset + part_depth)
        bias, so_far = program.filled(0, bias.shape), stage.out


def _multiply(
    program: Program, rows: Rows, panels: View, columns: int, tile: Tile, bias: View, finish: Finish
) -> None:
    target, (b_batch, panel_count, taps, tap_depth, width) = program.target, panels.shape
    depth = taps * tap_depth
    cost = rows.batch * rows.count * depth * columns
    jobs = ceil_div(program.wanted_jobs(cost), rows.batch)
    if depth * columns <= RESIDENT_WEIGHTS:
        block, shares = _SMALL_ROW_BLOCK, jobs
    else:
        block, shares = int(_LARGE_ROW_BLOCK * target.cache), ceil_div(jobs, 2 * panel_count)
    most_rows = max(block // (tap_depth * rows.footprint), 8 * tile.rows)
    most_rows = most_rows if rows.found_by == "strided" else min(most_rows, MAX_WINDOW_ROWS)
    job_rows = even_share(rows.count, min(most_rows, ceil_div(rows.count, shares)), tile.rows)
    row_blocks = ceil_div(rows.count, job_rows)
    job_columns = even_share(columns, ceil_div(columns, ceil_div(jobs, row_blocks)), width)
    panel_blocks = ceil_div(columns, job_columns)
    run = tap_depth * rows.joined_taps
    if width == 1:
        template: Gemm = dots.Dots(tile, finish.tail, 1, run % target.lanes != 0, rows.found_by)
    else:
        unroll = next(n for n in (target.unroll, 3, 1) if n <= target.unroll and run % n == 0)
        lead = lead_for(target, depth * width)
        template = Gemm(tile, finish.tail, unroll, columns % width != 0, rows.found_by, lead)
    program.launch(
        template,
        rows.batch * row_blocks * panel_blocks,
        cost + rows.batch * depth * columns * elementwise.MOVE_COST,
        a=rows.start,
        b=panels,
        b_batch=panels.strides[0] if b_batch > 1 else 0,
        bias=bias,
        out=finish.out,
        out_gap=finish.out.row_gap,
        tail=finish.operands,
        row_count=rows.count,
        columns=columns,
        total_depth=depth,
        depth=run,
        job_rows=job_rows,
        job_columns=job_columns,
        row_blocks=row_blocks,
        panel_blocks=panel_blocks,
        **rows.arguments,
    )
    size = f"{rows.batch} x {rows.count} x {depth} x {columns}"
    program.describe(cost, f"{size}, {rows.found_by}, tile {tile.rows} x {tile.vectors}")
