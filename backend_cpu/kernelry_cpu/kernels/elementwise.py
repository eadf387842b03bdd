"""One loop nest for every formula over strided views, which includes every copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelry_cpu.kernels.formulas import Formula
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.views import Shape, View, merged_axes
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Condition, Int, Pointer

_COPY = Formula(result=("operand", 0))
# Moving a float takes about as long as this many multiply-adds.
MOVE_COST = 16
# A strided job touches at most this many cache lines of a view before it comes back to them.
_STRIDED_COLUMNS = 256


@dataclass(frozen=True)
class Map:
    """`out = formula(operands)`. A job is a block of the last two axes.

    `views` is the result and then the operands; `strides` has each view's for each axis.
    """

    formula: Formula
    # Each view's stride along the last axis, if all are 0 or 1. Otherwise floats go one by one.
    inner_strides: tuple[int, ...] | None

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        job, column_block = divmod(job, a.column_blocks)
        job, row_block = divmod(job, a.row_blocks)
        starts = a.views
        for length, strides in zip(a.lengths[:-2], a.strides, strict=False):
            job, index = divmod(job, length)
            starts = [start + index * s for start, s in zip(starts, strides, strict=True)]
        first_row, first_column = row_block * a.job_rows, column_block * a.job_columns
        last_column = (first_column + a.job_columns).at_most(a.lengths[-1])
        with f.loop(first_row, (first_row + a.job_rows).at_most(a.lengths[-2])) as row:
            rows = [start + row.index * s for start, s in zip(starts, a.strides[-2], strict=True)]
            if self.inner_strides is None:
                self._one_by_one(f, rows, a.strides[-1], first_column, last_column)
            else:
                self._by_vectors(f, rows, self.inner_strides, first_column, last_column)

    def _one_by_one(
        self, f: Function, rows: list[Pointer], strides: list[Int], start: Int, stop: Int
    ) -> None:
        with f.loop(start, stop) as column:
            out, *operands = (row + column.index * s for row, s in zip(rows, strides, strict=True))
            out.store_first(self.formula.apply([operand.broadcast() for operand in operands]))

    def _by_vectors(
        self, f: Function, rows: list[Pointer], strides: Shape, start: Int, stop: Int
    ) -> None:
        pairs = zip(rows[1:], strides[1:], strict=True)
        sources = [row if stride else row.broadcast() for row, stride in pairs]

        def vector(at: Int, mask: Condition | None) -> None:
            operands = [(s + at).load(mask, 1.0) if isinstance(s, Pointer) else s for s in sources]
            (rows[0] + at).store(self.formula.apply(operands), mask)

        whole = stop - divmod(stop - start, f.lanes)[1]
        with f.loop(start, whole, f.lanes, may_skip=True) as column:
            vector(column.index, None)
        with f.when(whole < stop):
            vector(whole, (stop - whole).first_lanes())


def compute(program: Program, out: View, formula: Formula, operands: Sequence[View]) -> None:
    """Write the formula of `operands`, which broadcast, to `out`."""
    if out.size == 0:
        return
    views = [out, *(view.broadcast(out.shape) for view in operands)]
    axes = merged_axes(out.shape, views) or [(1, (1,) * len(views))]
    by_length = sorted(range(len(axes)), key=lambda i: axes[i][0])
    # A very short last axis is not worth a loop.
    inner = axes.pop(by_length[-1] if axes[-1][0] < 4 else -1)
    vectorized = inner[1][0] == 1 and set(inner[1]) <= {0, 1}
    # The rows come from the axis along which a strided view is contiguous, else the longest.
    axes.sort(key=lambda axis: (not vectorized and 1 in axis[1], axis[0]))
    lengths, strides = zip(*(axes or [(1, (0,) * len(views))]), inner, strict=True)

    cost = out.size * (MOVE_COST * len(operands) + formula.length)
    job_size = ceil_div(out.size, program.wanted_jobs(cost))
    widest = job_size if vectorized else min(job_size, _STRIDED_COLUMNS)
    job_columns = even_share(lengths[-1], widest, program.target.lanes)
    job_rows = even_share(lengths[-2], job_size // job_columns)
    blocks = ceil_div(lengths[-2], job_rows), ceil_div(lengths[-1], job_columns)
    program.launch(
        Map(formula, inner[1] if vectorized else None),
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
    compute(program, out, _COPY, [source])
    return out


def dense(program: Program, view: View) -> View:
    """The same elements in row-major order, copied only if they are not."""
    return view if view.is_dense else copy(program, program.new(view.shape), view)


def reshaped(program: Program, view: View, shape: Shape) -> View:
    result = view.reshaped(shape) or dense(program, view).reshaped(shape)
    assert result is not None
    return result


def padded(program: Program, x: View, paddings: Sequence[tuple[int, int]], fill: float) -> View:
    out = inside = program.new(tuple(n + sum(p) for n, p in zip(x.shape, paddings, strict=True)))
    for axis, (before, after) in enumerate(paddings):
        for start, length in ((0, before), (before + x.shape[axis], after)):
            copy(program, inside.along(axis, start, length), program.filled(fill))
        inside = inside.along(axis, before, x.shape[axis])
    copy(program, inside, x)
    return out
