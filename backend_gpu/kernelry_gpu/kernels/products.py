"""Matrix products and convolutions, which are one kernel: a matrix is an image of one line."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import kernelry as kr
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.epilogue import sum_type
from kernelry_gpu.kernels.factors import Weights, factors_of, word_type
from kernelry_gpu.kernels.mapping import as_whole, fill, reshaped, widened
from kernelry_gpu.kernels.parts import finished, first_epilogue, part_length
from kernelry_gpu.kernels.table import FLOATS, LEVELS, Task, kernel
from kernelry_gpu.kernels.teams import team_source, teams_for
from kernelry_gpu.kernels.tiles import Product, Tile, candidates
from kernelry_gpu.kernels.timing import fastest
from kernelry_gpu.kernels.windows import geometry_arguments, geometry_fits
from kernelry_gpu.layout import FLOAT32, UINT8, Shape, View, ceil_div, round_up
from kernelry_gpu.limits import MAX_ELEMENTS
from kernelry_gpu.sources import source

# Tiles are ordered so that this many bytes of input meet every panel while still in a cache.
_BAND_BYTES = 1 << 18
_FEW_COLUMNS = 3


class _Rows(NamedTuple):
    """The left-hand side. `steps` lead from one matrix to the next in x, rows and channels."""

    x: View
    rows: int
    depth: int
    steps: Shape
    geometry: tuple[Shape, ...] | None = None


@kernel("BatchMatMul", "_FusedMatMul", dtypes=FLOATS)
@kernel("IntegerMatMul", "QuantizedMatMul", dtypes=LEVELS, replaceable=True)
def matmul(encoder: Encoder, task: Task) -> View:
    a, b = encoder.strided(task.inputs["a"]), task.inputs["b"]
    a = a.permuted((0, 2, 1)) if task.attrs["transpose_a"] else encoder.view(task.inputs["a"])
    a = as_whole(encoder, widened(encoder, a))
    (batch, rows, columns), depth = task.output.shape, a.shape[2]
    if b.shape[0] == 1:
        batch, rows = 1, batch * rows
    axes, shape = (0, 2, 1) if task.attrs["transpose_b"] else (0, 1, 2), (batch, 1, depth, columns)
    left = _Rows(a, rows, depth, (a.strides[0] if a.shape[0] > 1 else 0, rows, 0))
    if columns <= _FEW_COLUMNS and a.dtype.kind == "f":
        return _dots(encoder, task, left, (0, axes[2], axes[1]))
    weights = Weights(b, axes, shape, lambda own, x: reshaped(own, x.permuted(axes), shape))
    return _multiply(encoder, task, left, weights)


def _has_usual_blocks(task: Task) -> bool:
    size = task.attrs["block_size"]
    return bool(size >= 4 and size.bit_count() == 1)


@kernel("MatMulNBits", dtypes=(*FLOATS, UINT8), accepts=_has_usual_blocks, replaceable=True)
def block_matmul(encoder: Encoder, task: Task) -> View:
    a, b = widened(encoder, encoder.view(task.inputs["a"])), task.inputs["b"]
    word = word_type(task.attrs["bits"])
    words = math.prod(b.shape[1:]) // word.itemsize
    shape = (1, 1, words, b.shape[0])

    def as_words(encoder: Encoder, given: View) -> View:
        return View(as_whole(encoder, given).block, word, shape, (0, 0, 1, words), 0, 0)

    left = _Rows(a, a.shape[0], a.shape[1], (0, 0, 0))
    return _multiply(encoder, task, left, Weights(b, word, shape, as_words))


@kernel("Conv2D", "FusedConv2D", dtypes=FLOATS, accepts=geometry_fits)
@kernel("QuantizedConv2D", dtypes=LEVELS, accepts=geometry_fits, replaceable=True)
def conv2d(encoder: Encoder, task: Task) -> View:
    x, filter = widened(encoder, encoder.view(task.inputs["x"])), task.inputs["filter"]
    (height, width, depth, channels), groups = filter.shape, task.attrs["groups"]
    rows, cells, columns = math.prod(task.output.shape[:3]), height * width, channels // groups

    def by_group(encoder: Encoder, given: View) -> View:
        return reshaped(encoder, given, (cells, depth, groups, columns)).permuted((2, 0, 1, 3))

    geometry = geometry_arguments(task, (height, width))
    is_plain = geometry[0] == geometry[1] and geometry[2:] == _one_line(rows)[2:]
    left = _Rows(x, rows, depth, (depth, 0, columns), None if is_plain else geometry)
    weights = Weights(filter, groups, (groups, cells, depth, columns), by_group)
    return _multiply(encoder, task, left, weights)


def _one_line(rows: int) -> tuple[Shape, ...]:
    return (1, rows), (1, rows), (1, 1), (1, 1), (1, 1), (0, 0)


def _multiply(encoder: Encoder, task: Task, left: _Rows, weights: Weights) -> View:
    count, cells, _, columns = weights.shape
    product = Product(count, left.rows, cells * left.depth, columns, left.geometry is not None)
    tuning = encoder.tuning
    while True:
        tile = fastest(encoder, candidates(tuning, sum_type(task), product), product, _trial)
        result = _launch(encoder, task, left, weights, tile)
        if isinstance(result, View):
            return result
        tuning = replace(tuning, limits=replace(tuning.limits, work_group=result))


def _launch(encoder: Encoder, task: Task, left: _Rows, weights: Weights, tile: Tile) -> View | int:
    """The result, or else the size of the largest work-group that this kernel's registers allow."""
    (count, cells, stored_rows, columns), (x, rows, depth, steps, geometry) = weights.shape, left
    in_panels, dtype = tile.kernel == "product_registers", sum_type(task)
    # A GPU stages four terms at a time, which must lie in one cell.
    cell = depth if in_panels or cells == 1 else round_up(depth, 4)
    width = tile.columns if in_panels else round_up(columns, 4)
    cell_rows, is_aligned = max(stored_rows, cell * (cells > 1)), x.room % 4 == steps[0] % 4 == 0
    factors = factors_of(encoder, task, x, weights, width, cell_rows)
    product = Product(count, rows, cells * cell, columns)
    if tile.part_length >= cells * depth:
        tile = tile._replace(part_length=max(product.terms, 1))
    parts, groups = tile.parts(product), count if steps[2] else 1
    epilogue = first_epilogue(encoder, task, parts, tile.lanes, groups)
    templates = ("formula", "epilogue", "factors", "team", "tiling", tile.kernel)
    macros = {"TEAMS": 0, **dict(tile.macros), **factors.macros, **epilogue.macros}
    program = source(*templates, dtype=dtype, lanes=tile.lanes, **macros)
    if (allowed := encoder.runtime.programs.get(program).work_group) < tile.work_items:
        return allowed
    down, across = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
    band = min(down, max(8, _BAND_BYTES // max(1, tile.rows * depth * x.dtype.itemsize)))
    encoder.launch(
        program,
        tile.work_groups(product) * tile.work_items,
        *factors.arguments,
        encoder.runtime.zeros(geometry[2][1] * depth * x.dtype.itemsize)
        if in_panels and geometry
        else x.block,
        *(geometry or _one_line(rows)),
        (rows, depth, x.room, cells * cell_rows * width if in_panels else is_aligned),
        (down, across, band, count),
        (*(steps if count > 1 else (0, 0, 0)), columns),
        # A lone cell never ends, which saves a GPU from looking for the next.
        (
            max(cell, 1) if cells > 1 or in_panels else 1 << 30 | cell,
            tile.part_length,
            product.terms,
            math.prod(task.output.shape[:-1]),
        ),
        *epilogue.arguments,
        group=tile.work_items,
        work=count * down * tile.rows * product.terms * across * tile.columns,
    )
    return finished(encoder, task, epilogue, parts, tile.lanes)


def _trial(encoder: Encoder, product: Product) -> Callable[[Tile], object]:
    count, rows, terms, columns, _ = product
    shapes = (count, rows, terms), (count, 1, terms, round_up(columns, 4))
    a, b = (fill(encoder, encoder.empty(shape, FLOAT32, 0), 1) for shape in shapes)
    task = Task("BatchMatMul", {"a": a, "b": b}, {}, kr.Spec((count, rows, b.shape[3]), FLOAT32))
    left, weights = (
        _Rows(a, rows, terms, (rows * terms, rows, 0)),
        Weights(b, 0, b.shape, lambda _, x: x),
    )
    return lambda tile: _launch(encoder, task, left, weights, tile)


def _dots(encoder: Encoder, task: Task, left: _Rows, axes: Shape) -> View:
    """`axes` put the depth of b last. Nothing is padded to a tile."""
    (x, rows, depth, steps, _), b = left, task.inputs["b"]
    count, columns, tuning = b.shape[0], task.output.shape[2], encoder.tuning

    def by_rows(encoder: Encoder, given: View) -> View:
        return as_whole(encoder, widened(encoder, given.permuted(axes)))

    shape = (count, columns, depth)
    weights = View.of(encoder.rearranged(b, ("rows", axes), by_rows), shape, x.dtype)
    results, run = count * rows * columns, tuning.lanes
    size = 1 if tuning.coarse else min(max(depth // (4 * run), 1), tuning.limits.work_group, 256)
    wanted = ceil_div(tuning.limits.compute_units * (1 if tuning.coarse else 256), results * size)
    # A small work-group has fewer chains, so only its lanes are counted on.
    span = part_length(depth, run, wanted, least=4096)
    parts = max(ceil_div(depth, span), 1)
    epilogue = first_epilogue(encoder, task, parts, 1)
    templates = ("formula", "epilogue", "dots")
    program = team_source(encoder, *templates, dtype=x.dtype, lanes=1, RUN=run, **epilogue.macros)
    # Work-items are numbered in 32 bits.
    teams = teams_for(encoder, program, min(span // run, MAX_ELEMENTS // (parts * results)))
    encoder.launch(
        program,
        teams.items(parts * results),
        x.block,
        weights.block,
        teams.argument(parts * results),
        (rows, count * rows, columns, depth),
        (steps[0], x.room, weights.strides[0], weights.room),
        span,
        *epilogue.arguments,
        work=results * depth,
    )
    return finished(encoder, task, epilogue, parts, 1)
