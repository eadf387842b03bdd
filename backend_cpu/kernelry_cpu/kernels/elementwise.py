"""One loop nest for every formula over strided views, which includes every copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelry_cpu.kernels.formulas import ABREAST, COPY, Formula
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.traversal import Access, TileCursor, traversal_of
from kernelry_cpu.kernels.views import Shape, View, merged_axes
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Condition, Int, Pointer, Vec

# Moving a float takes about as long as this many multiply-adds.
MOVE_COST = 16
# A job that comes back to its cache lines for each row has at least so many columns and floats.
_STRIDED_COLUMNS, _STRIDED_FLOATS = 64, 8192
# In instructions. A longer formula is written out for several vectors abreast.
_SHORT_FORMULA = 16


@dataclass(frozen=True)
class Map:
    """`out = formula(operands)`. A job is a block of the last two axes.

    `views` is the result and then the operands; `strides` has each view's for each axis.
    The last tile along an axis steps back and repeats some floats, so `out` overlaps no operand.
    """

    formula: Formula
    height: int
    accesses: tuple[Access, ...]

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        job, column_block = divmod(job, a.column_blocks)
        job, row_block = divmod(job, a.row_blocks)
        starts, (row_count, width) = a.views, a.lengths[-2:]
        for length, strides in zip(a.lengths[-3::-1], a.strides[-3::-1], strict=True):
            job, index = divmod(job, length)
            starts = [start + index * s for start, s in zip(starts, strides, strict=True)]
        first_row, first_column = row_block * a.job_rows, column_block * a.job_columns
        end_column = (first_column + a.job_columns).at_most(width)
        last_tile = (width - f.lanes).at_least(0)
        out, *operands = (
            TileCursor(f, access, self.height, (row_stride, stride), width)
            for access, row_stride, stride in zip(self.accesses, *a.strides[-2:], strict=True)
        )

        def block(whole_vectors: bool) -> None:
            with f.loop(first_row, (first_row + a.job_rows).at_most(row_count), self.height) as row:
                top = row.index.at_most(row_count - self.height)
                rows = [start + top * s for start, s in zip(starts, a.strides[-2], strict=True)]
                if not whole_vectors:
                    self._short_row(rows, width.first_lanes())
                    return
                sources = list(zip(operands, rows[1:], self.accesses[1:], strict=True))
                fixed = {x: x.load(at, first_column) for x, at, how in sources if how == "fixed"}

                def tile_at(column: Int) -> None:
                    tiles = [fixed.get(x) or x.load(at, column) for x, at, _ in sources]
                    out.store(rows[0], column, self._applied(f, tiles))

                done = first_column
                is_long = self.formula.length > _SHORT_FORMULA
                if self.height == 1 and is_long and self.formula.abreast > 1:
                    turn = ABREAST * f.lanes
                    done += (end_column - first_column) // turn * turn
                    with f.loop(first_column, done, turn, may_skip=True) as turns:
                        for offset in f.in_step(range(0, turn, f.lanes)):
                            tile_at(turns.index + offset)
                with f.loop(done, end_column, f.lanes, may_skip=True) as columns:
                    tile_at(columns.index.at_most(last_tile))

        if self.height == 1 and "scattered" not in self.accesses:
            f.either(width >= f.lanes, block)
        else:
            block(True)

    def _short_row(self, rows: list[Pointer], mask: Condition) -> None:
        pairs = zip(rows[1:], self.accesses[1:], strict=True)
        operands = [
            row.broadcast() if how == "fixed" else row.load(mask, 1.0) for row, how in pairs
        ]
        rows[0].store(self.formula.apply(operands), mask)

    def _applied(self, f: Function, tiles: list[list[Vec]]) -> list[Vec]:
        count = self.height
        if count <= self.formula.abreast or self.formula.length <= _SHORT_FORMULA:
            return [
                self.formula.apply([tile[i] for tile in tiles]) for i in f.in_step(range(count))
            ]
        size, turn = count * f.lanes, self.formula.abreast * f.lanes
        result, *spilled = (f.stack(size) for _ in range(1 + len(tiles)))
        for room, tile in zip(spilled, tiles, strict=True):
            for i, vector in enumerate(tile):
                (room + i * f.lanes).store(vector)
        with f.loop(0, size, turn) as loop:
            for offset in f.in_step(range(0, turn, f.lanes)):
                at = loop.index + offset
                (result + at).store(self.formula.apply([(room + at).load() for room in spilled]))
        return [(result + at).load() for at in range(0, size, f.lanes)]


def compute(program: Program, out: View, formula: Formula, operands: Sequence[View]) -> None:
    """Write the formula of `operands`, which broadcast, to `out`."""
    if (size := out.size) == 0:
        return
    views, lanes = [out, *(view.broadcast(out.shape) for view in operands)], program.target.lanes
    merged = merged_axes(out.shape, views) or [(1, (1,) * len(views))]
    axes, height, accesses = traversal_of(merged, lanes)
    lengths, strides = zip(*axes, strict=True)
    rows, columns = lengths[-2:]

    cost = size * (MOVE_COST * len(operands) + formula.length)
    widest = job_size = ceil_div(size, program.wanted_jobs(cost))
    if "scattered" in accesses or "columns" in accesses:
        widest = min(job_size, max(_STRIDED_COLUMNS, _STRIDED_FLOATS // rows))
    job_columns = even_share(columns, min(widest, job_size // height), lanes)
    job_rows = even_share(rows, job_size // job_columns, height)
    blocks = ceil_div(rows, job_rows), ceil_div(columns, job_columns)
    program.launch(
        Map(formula, height, accesses),
        math.prod(lengths[:-2]) * math.prod(blocks),
        cost,
        views=views,
        lengths=lengths,
        strides=strides,
        job_rows=job_rows,
        job_columns=job_columns,
        row_blocks=blocks[0],
        column_blocks=blocks[1],
    )


def copy(program: Program, out: View, source: View) -> View:
    if not out.coincides_with(source):
        compute(program, out, COPY, [source])
    return out


def dense(program: Program, view: View) -> View:
    """The same elements in row-major order, copied only if they are not."""
    return view if view.is_dense else copy(program, program.new(view.shape), view)


def in_even_rows(program: Program, view: View) -> View:
    """`dense`, for a kernel that can skip a gap after each row."""
    return view if view.has_even_rows else dense(program, view)


def reshaped(program: Program, view: View, shape: Shape) -> View:
    result = view.reshaped(shape) or dense(program, view).reshaped(shape)
    assert result is not None
    return result


def padded(program: Program, x: View, paddings: Sequence[tuple[int, int]], fill: float) -> View:
    out = program.new(tuple(n + sum(p) for n, p in zip(x.shape, paddings, strict=True)))
    return pad_into(program, out, x, paddings, fill)


def pad_into(
    program: Program, out: View, x: View, paddings: Sequence[tuple[int, int]], fill: float
) -> View:
    inside = out
    for axis, (before, after) in enumerate(paddings):
        for start, length in ((0, before), (before + x.shape[axis], after)):
            if length:
                copy(program, inside.along(axis, start, length), program.filled(fill))
        inside = inside.along(axis, before, x.shape[axis])
    copy(program, inside, x)
    return out
