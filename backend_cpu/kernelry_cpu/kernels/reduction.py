"""Reductions, and softmax."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.views import View
from kernelry_cpu.simd import vector_math
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments, Template
from kernelry_cpu.simd.values import Condition, Int, IntLike, Pointer, Vec

# How each combines two values, and the value that changes nothing.
REDUCTIONS: dict[str, tuple[Callable[[Vec, Vec], Vec], float]] = {
    "Sum": (Vec.__add__, 0.0),
    "Mean": (Vec.__add__, 0.0),
    "Max": (vector_math.maximum, -math.inf),
    "Min": (vector_math.minimum, math.inf),
}
# Sums are taken in blocks of blocks of this many terms, to keep rounding errors small.
_BLOCK = 64


def _fold(
    f: Function, op: str, start: IntLike, stop: Int, term: Callable[[Int], Vec], levels: int = 2
) -> Vec:
    """`term(i)` combined for i from `start` up to `stop`."""
    combine, neutral = REDUCTIONS[op]
    step = _BLOCK**levels
    with f.loop(start, stop, step, [f.vec(neutral)], may_skip=True) as loop:
        if levels:
            part = _fold(f, op, loop.index, (loop.index + step).at_most(stop), term, levels - 1)
        else:
            part = term(loop.index)
        loop.values = [combine(loop.values[0], part)]
    total: Vec = loop.values[0]
    return total


def _fold_row(f: Function, op: str, length: Int, term: Callable[..., Vec]) -> Vec:
    """`term(offset, mask)` combined over a row, in every lane."""
    combine, neutral = REDUCTIONS[op]
    vectors, rest = divmod(length, f.lanes)
    total = _fold(f, op, 0, vectors, lambda i: term(i * f.lanes, None))
    mask = rest.first_lanes()
    last = mask.select(term(vectors * f.lanes, mask), f.vec(neutral))
    return combine(total, last).across_lanes(combine)


def _job_rows(a: Arguments, job: Int) -> tuple[Int, Int]:
    first = job * a.job_rows
    return first, (first + a.job_rows).at_most(a.rows)


@dataclass(frozen=True)
class ReduceRows:
    """[rows, length] to [rows]."""

    op: str

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        with f.loop(*_job_rows(a, job)) as row:
            x: Pointer = a.x + row.index * a.length
            total = _fold_row(f, self.op, a.length, lambda at, mask: (x + at).load(mask))
            (a.out + row.index).store_first(
                total / a.length.as_vec() if self.op == "Mean" else total
            )


@dataclass(frozen=True)
class ReduceColumns:
    """[outer, length, columns] to [outer, columns]. A "row" of a job is one vector of results."""

    op: str
    ragged: bool

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        with f.loop(*_job_rows(a, job)) as row:
            outer, vector = divmod(row.index, a.vectors)
            column = vector * f.lanes
            mask = (a.columns - column).first_lanes() if self.ragged else None
            x: Pointer = a.x + (outer * a.length * a.columns + column)
            total = _fold(f, self.op, 0, a.length, lambda i: (x + i * a.columns).load(mask))
            total = total / a.length.as_vec() if self.op == "Mean" else total
            (a.out + (outer * a.columns + column)).store(total, mask)


@dataclass(frozen=True)
class SoftmaxRows:
    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        with f.loop(*_job_rows(a, job)) as row:
            x, out = (start + row.index * a.length for start in (a.x, a.out))
            largest = _fold_row(f, "Max", a.length, lambda at, mask: (x + at).load(mask))

            def power(at: Int, mask: Condition | None) -> Vec:
                y = vector_math.exp((x + at).load(mask, -math.inf) - largest)
                (out + at).store(y, mask)
                return y

            factor = 1.0 / _fold_row(f, "Sum", a.length, power)
            whole = a.length // f.lanes * f.lanes
            with f.loop(0, whole, f.lanes, may_skip=True) as column:
                (out + column.index).store((out + column.index).load() * factor)
            mask = (a.length - whole).first_lanes()
            (out + whole).store((out + whole).load(mask) * factor, mask)


def _launch(program: Program, template: Template, rows: int, x: View, **more: int | View) -> None:
    cost = x.size * elementwise.MOVE_COST
    job_rows = even_share(rows, rows // program.wanted_jobs(cost))
    x = elementwise.dense(program, x)
    program.launch(
        template, ceil_div(rows, job_rows), cost, x=x, rows=rows, job_rows=job_rows, **more
    )


def reduce(program: Program, node: Node) -> View:
    x, axes, out = program[node.inputs["x"]], node.attrs["axes"], program.new(node.output.shape)
    if not axes:
        return x
    length = math.prod(x.shape[axis] for axis in axes)
    columns = math.prod(x.shape[axes[-1] + 1 :])
    if math.prod(x.shape[axes[0] : axes[-1] + 1]) != length or not x.is_dense:
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        x, columns = x.transposed([*kept, *axes]), 1
    if columns == 1:
        _launch(program, ReduceRows(node.op), out.size, x, out=out, length=length)
    else:
        lanes = program.target.lanes
        sizes = {"length": length, "columns": columns, "vectors": ceil_div(columns, lanes)}
        template = ReduceColumns(node.op, columns % lanes != 0)
        _launch(program, template, out.size // columns * sizes["vectors"], x, out=out, **sizes)
    return out


def softmax(program: Program, node: Node) -> View:
    x, axis = program[node.inputs["x"]], node.attrs["axis"]
    swap = list(range(len(x.shape)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    x = x.transposed(swap)
    out = program.new(x.shape)
    _launch(program, SoftmaxRows(), x.size // x.shape[-1], x, out=out, length=x.shape[-1])
    return out.transposed(swap)
