"""A reduction in which each lane follows one line, with its accumulator in a register.

It suits many short lines, since no lanes are ever combined. For distances between `x[n, 3]` and
`y[m, 3]` the lanes lie along `m`, in a transposed copy of `y`:

    for i in rows:
        for j in columns, a vector at a time:
            out[i, j] = sum((x[i, k] - y_transposed[k, j]) ** 2 for k in range(3))
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from typing_extensions import override

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.formula import Formula
from kernelry_cpu.kernels.reductions.combining import ARG_REDUCTIONS, REDUCTIONS, beats, neutral
from kernelry_cpu.kernels.traversal import ALONG, Access, Block, Grid, grid_of
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share
from kernelry_cpu.program.lengths import Length, hint, reaches, smaller
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import INT32, INT64, DType, in_registers
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Int
from kernelry_cpu.simd.vectors import Vec

# An operand whose elements are each read this often repays a transposed copy.
_REUSED = 4
# In bytes: what a job reads of an operand that all its rows share stays in the first-level cache.
_SHARED_BLOCK = 16 << 10


class Arguments(NamedTuple, Generic[Ptr, Word]):
    grid: Grid[Ptr, Word]
    length: Word
    # Each operand's stride along a line.
    steps: Sequence[Word]


@dataclass(frozen=True)
class ReduceLanes(Template[Arguments[View, Length], Arguments[Pointer, Int]]):
    op: str
    formula: Formula
    # Of the terms, and of an argmax's running index.
    dtype: DType
    index_dtype: DType
    accesses: tuple[Access, ...]
    vectors: int

    @override
    def emit(self, f: Function, a: Arguments[Pointer, Int], job: Int, thread: Int) -> None:
        block, count = Block(a.grid, job), self.vectors
        out, *operands = block.cursors(self.accesses, 1)
        op = ARG_REDUCTIONS.get(self.op, self.op)
        start = [f.vec(neutral(op, self.dtype), self.dtype)] * count
        start += [f.vec(0, self.index_dtype)] * count * (self.op in ARG_REDUCTIONS)
        with block.rows(1) as rows, f.loop(block.first, block.end, count * f.lanes) as turn:
            columns = [(turn.index + i * f.lanes).at_most(block.last_tile) for i in range(count)]
            with f.loop(0, a.length, carry=start) as line:
                here = [
                    row + line.index * step for row, step in zip(rows[1:], a.steps, strict=True)
                ]
                for i, column in f.interleaved(enumerate(columns)):
                    loaded = [x.load(at, column)[0] for x, at in zip(operands, here, strict=True)]
                    term, so_far = self.formula.apply(loaded), line.values[i::count]
                    line.values[i::count] = self._taken(term, line.index, *so_far)
            for column, y in zip(columns, line.values[-count:], strict=True):
                y = y / Vec.of_int(a.length, y.dtype) if self.op == "Mean" else y
                out.store(rows[0], column, [y.astype(in_registers(rows[0].dtype))])

    def _taken(self, term: Vec, at: Int, total: Vec, index: Vec | None = None) -> list[Vec]:
        if index is None:
            return [REDUCTIONS[self.op](total, term)]
        wins = beats(self.op, term, total)
        return [wins.select(term, total), wins.select(Vec.of_int(at, index.dtype), index)]


def lane_axis(out: View, lanes: int) -> int:
    """The axis of `out` along which the lanes should lie."""
    longest = max(range(len(out.shape)), key=lambda axis: hint(out.shape[axis]))
    return len(out.shape) - 1 if hint(out.shape[-1]) >= 4 * lanes else longest


def is_reused(view: View) -> bool:
    return (
        math.prod(hint(n) for n, s in zip(view.shape, view.strides, strict=True) if not s)
        >= _REUSED
    )


def _contiguous_along(program: Program, view: View, axis: int) -> View:
    """A copy of the distinct elements."""
    own = tuple(n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True))
    order = sorted(range(len(own)), key=lambda each: each == axis)
    copied = elementwise.stored(program, view.strided(own, view.strides).transposed(order))
    return copied.transposed([order.index(each) for each in range(len(own))]).broadcast(view.shape)


def reduce(
    program: Program, op: str, out: View, formula: Formula, dtype: DType, operands: list[View]
) -> None:
    """The operands have the axes of `out`, which has at least one, and then the reduced one."""
    widest = formula.widest(operands)
    lanes, length = program.target.lanes_for(widest), operands[0].shape[-1]
    axis = lane_axis(out, lanes)
    operands = [
        _contiguous_along(program, x, axis) if x.strides[axis] not in ALONG and is_reused(x) else x
        for x in operands
    ]
    views = [out, *operands]
    axes = [(n, tuple(view.strides[i] for view in views)) for i, n in enumerate(out.shape)]
    columns = axes.pop(axis)
    axes = [*(axes or [(1, (0,) * len(views))]), columns]
    accesses = tuple(
        ALONG.get(s, "scattered") if reaches(columns[0], lanes) else "scattered" for s in columns[1]
    )
    # Scattered loads are a long stretch of code, and keep the core busy by themselves.
    vectors = (
        1 if "scattered" in accesses[1:] or hint(columns[0]) < 2 * lanes else formula.interleave
    )

    cost = out.size * length * (MOVE_COST + formula.length)
    job_width = job_size = ceil_div(out.size, program.wanted_jobs(cost))
    if any(stride == 0 != along for stride, along in zip(axes[-2][1], columns[1], strict=True)):
        job_width = job_size if axes[-2][0] == 1 else _SHARED_BLOCK // (length * widest)
    job_columns = even_share(columns[0], smaller(job_width, job_size), vectors * lanes)
    grid, jobs = grid_of(views, axes, even_share(axes[-2][0], job_size // job_columns), job_columns)
    index_dtype = INT32 if widest <= 4 and length < 1 << 31 else INT64
    template = ReduceLanes(op, formula, in_registers(dtype), index_dtype, accesses, vectors)
    arguments = Arguments(grid, length, [view.strides[-1] for view in operands])
    program.launch(template, arguments, lanes=lanes, jobs=jobs, cost=cost)
