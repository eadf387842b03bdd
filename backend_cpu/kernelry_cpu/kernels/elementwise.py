"""One loop nest for every formula over strided views, which includes every copy.

    for row in job's rows:                  # the other axes are taken from the job's number
        for column in job's columns, a vector at a time:
            out[row, column] = formula(x[row, column] for x in operands)

A slice is a view, so `u[2:, 1:-1] + u[:-2, 1:-1]` is one such loop. Where an operand is a pad or
a join, the loop runs once for each cell in which all operands are views.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from typing_extensions import override

from kernelry_cpu.kernels import parts
from kernelry_cpu.kernels.formula import COPY, INTERLEAVE, Formula
from kernelry_cpu.kernels.traversal import ALONG, Access, Block, Grid, grid_of, traversal_of
from kernelry_cpu.program import piecewise
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share
from kernelry_cpu.program.lengths import Length, hint, is_free, larger, reaches, smaller
from kernelry_cpu.program.piecewise import Piecewise
from kernelry_cpu.program.program import Program, Step
from kernelry_cpu.program.views import Shape, View, merged_axes
from kernelry_cpu.simd.abi import Template
from kernelry_cpu.simd.elements import DType
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec

# A job that comes back to its cache lines for each row has at least so many columns and elements.
_STRIDED_COLUMNS, _STRIDED_ELEMENTS = 64, 8192
# In instructions. A longer formula is interleaved.
_SHORT_FORMULA = 16
# A cell with less than this part of the elements is a border.
_BORDER = 1 / 32
_ANY_STRIDE: Access = "scattered"


@dataclass(frozen=True)
class Map(Template[Grid[View, Length], Grid[Pointer, Int]]):
    """`out = formula(operands)`. Some elements are written twice, so `out` overlaps no operand."""

    formula: Formula
    height: int
    accesses: tuple[Access, ...]
    # Whether its vectors are wider than usual. It is then launched only for rows that fill them.
    is_wide: bool = False

    @override
    def emit(self, f: Function, a: Grid[Pointer, Int], job: Int, thread: Int) -> None:
        block = Block(a, job)
        out, *operands = block.cursors(self.accesses, self.height)

        def walk(whole_vectors: bool) -> None:
            with block.rows(self.height) as rows:
                if not whole_vectors:
                    self._short_row(rows, block.width.first_lanes())
                    return
                sources = list(zip(operands, rows[1:], self.accesses[1:], strict=True))
                fixed = {x: x.load(at, block.first) for x, at, how in sources if how == "fixed"}

                def tile_at(column: Int) -> None:
                    tiles = [fixed.get(x) or x.load(at, column) for x, at, _ in sources]
                    out.store(rows[0], column, self._applied(f, tiles, rows[0].dtype))

                done = block.first
                is_long = self.formula.length > _SHORT_FORMULA and f.lanes > 1 and not self.is_wide
                if self.height == 1 and is_long and self.formula.interleave > 1:
                    turn = INTERLEAVE * f.lanes
                    done += (block.end - block.first) // turn * turn
                    with f.loop(block.first, done, turn, may_skip=True) as turns:
                        for offset in f.interleaved(range(0, turn, f.lanes)):
                            tile_at(turns.index + offset)
                with f.loop(done, block.end, f.lanes, may_skip=True) as columns:
                    tile_at(columns.index.at_most(block.last_tile))

        if self.height == 1 and "scattered" not in self.accesses and not self.is_wide:
            f.either(block.width >= f.lanes, walk)
        else:
            walk(True)

    def _short_row(self, rows: list[Pointer], mask: Condition) -> None:
        pairs = zip(rows[1:], self.accesses[1:], strict=True)
        operands = [row.broadcast() if how == "fixed" else row.load(mask, 1) for row, how in pairs]
        rows[0].store(self.formula.apply(operands), mask)

    def _applied(self, f: Function, tiles: list[list[Vec]], dtype: DType) -> list[Vec]:
        count, formula = self.height, self.formula
        if count <= formula.interleave or formula.length <= _SHORT_FORMULA:
            return [formula.apply([tile[i] for tile in tiles]) for i in f.interleaved(range(count))]
        size, turn = count * f.lanes, formula.interleave * f.lanes
        result, spilled = f.stack(size, dtype), [f.stack(size, tile[0].dtype) for tile in tiles]
        for room, tile in zip(spilled, tiles, strict=True):
            for i, vector in enumerate(tile):
                (room + i * f.lanes).store(vector)
        with f.loop(0, size, turn) as loop:
            for offset in f.interleaved(range(0, turn, f.lanes)):
                at = loop.index + offset
                (result + at).store(formula.apply([(room + at).load() for room in spilled]))
        return [(result + at).load() for at in range(0, size, f.lanes)]


def _step(
    program: Program, out: View, formula: Formula, operands: Sequence[View], whole: Length
) -> Step:
    """`out` has elements, and is a part of a result that has `whole`."""
    views, size = [out, *(view.broadcast(out.shape) for view in operands)], out.size
    if formula == COPY and out.dtype == views[1].dtype:
        views = [view.as_bits() for view in views]
    unit, widest = (1, (1,) * len(views)), formula.widest(views)
    merged, lanes = merged_axes(out.shape, views), program.target.lanes_for(widest)
    if hint(size) < hint(whole) * _BORDER:
        # One small kernel serves all borders, whatever their strides.
        axes = [*[unit] * (max(2, len(out.shape)) - len(merged)), *merged]
        accesses = (_ANY_STRIDE,) * len(views)
        lanes, height, is_wide = 1, 1, False
    else:
        axes, height, accesses = traversal_of(merged or [unit], lanes)
        # Narrow elements fill a register too. And code that branches cannot be interleaved, but
        # LLVM splits wide vectors to the same effect.
        most = program.target.lanes * 4 // widest
        most = max(most, 2 * program.target.lanes) if formula.branches else most
        is_contiguous = height == 1 and set(accesses) <= {*ALONG.values()}
        if is_wide := is_contiguous and lanes < most and reaches(axes[-1][0], most):
            lanes = most
    rows, columns = axes[-2][0], axes[-1][0]

    cost = size * (MOVE_COST * len(operands) + formula.length)
    job_width = job_size = ceil_div(size, program.wanted_jobs(cost))
    if "scattered" in accesses or "columns" in accesses:
        job_width = smaller(job_size, larger(_STRIDED_COLUMNS, _STRIDED_ELEMENTS // rows))
    job_columns = even_share(columns, smaller(job_width, job_size // height), lanes)
    job_rows = even_share(rows, job_size // job_columns, height)
    grid, jobs = grid_of(views, axes, job_rows, job_columns)
    template = Map(formula, height, accesses, is_wide)
    return program.step(template, grid, lanes=lanes, jobs=jobs, cost=cost)


def cells_of(
    shape: Shape, operands: Sequence[View | Piecewise]
) -> list[list[tuple[Length, Length]]]:
    """For each axis, the start and length of each stretch that no operand's border cuts."""
    joined = [x for x in operands if isinstance(x, Piecewise)]
    borders = (
        sorted({0, length}.union(*(x.borders(axis) for x in joined)))
        for axis, length in enumerate(shape)
    )
    return [
        [(start, end - start) for start, end in itertools.pairwise(each) if end > start]
        for each in borders
    ]


def compute(
    program: Program, out: View, formula: Formula, operands: Sequence[View | Piecewise]
) -> None:
    """Write the formula of `operands` to `out`. Views broadcast, and the others have its shape."""
    if out.size == 0:
        return
    views = [x for x in operands if isinstance(x, View)]
    if len(views) == len(operands):
        program.steps.append(_step(program, out, formula, views, out.size))
        return
    whole = [x.broadcast(out.shape) if isinstance(x, View) else x for x in operands]
    steps = []
    for cell in itertools.product(*cells_of(out.shape, operands)):
        start, size = zip(*cell, strict=True)
        views = [view for x in whole if isinstance(view := x.sliced(start, size), View)]
        steps.append(_step(program, out.sliced(start, size), formula, views, out.size))
    parts.launch(program, steps)


def copy(program: Program, out: View, source: View | Piecewise) -> View:
    """What already lies in its place is left there. float16 and float32 convert to each other."""
    pairs = [(out, source)] if isinstance(source, View) else list(source.places_in(out))
    moved = [(into, view) for into, view in pairs if into.size and not into.coincides_with(view)]
    parts.launch(program, [_step(program, into, COPY, [view], out.size) for into, view in moved])
    return out


def stored(program: Program, x: View | Piecewise, dtype: DType | None = None) -> View:
    """A dense copy."""
    return copy(program, program.new(x.shape, x.dtype if dtype is None else dtype), x)


def padded(
    program: Program, x: View | Piecewise, paddings: Sequence[tuple[Length, Length]], fill: View
) -> View | Piecewise:
    """`fill` is one element. A free border may be empty, so it cannot be a piece."""
    if not any(is_free(length) for pair in paddings for length in pair):
        return piecewise.padded(x, paddings, fill)
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, paddings, strict=True))
    out = stored(program, fill.broadcast(shape))
    copy(program, out.sliced(tuple(before for before, _ in paddings), x.shape), x)
    return out


def zeros(program: Program, length: Length, dtype: DType) -> View:
    if is_free(length):
        return stored(program, program.filled(0, dtype).broadcast((length,)))
    return program.filled(0, dtype, (length,))


def dense(program: Program, view: View | Piecewise) -> View:
    """The same elements in row-major order, copied only if they are not."""
    return view if isinstance(view, View) and view.is_dense else stored(program, view)


def in_even_rows(program: Program, view: View) -> View:
    """`dense`, for a kernel that can skip a gap after each row."""
    return view if view.has_even_rows else dense(program, view)


def reshaped(program: Program, view: View, shape: Shape) -> View:
    result = view.reshaped(shape) or dense(program, view).reshaped(shape)
    assert result is not None
    return result
