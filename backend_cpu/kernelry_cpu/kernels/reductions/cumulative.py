"""Cumulative sums and products. Terms are taken in order, so results are NumPy's to the bit."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from typing_extensions import override

from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share
from kernelry_cpu.program.lengths import Length, hint, larger, smaller
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd import storage
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import in_registers
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.loops import each_vector
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec

CUMULATIVE = ("Cumsum", "Cumprod")
# A job's running totals stay on the stack, and in the first-level cache.
_MOST_COLUMNS = 2048


class Arguments(NamedTuple, Generic[Ptr, Word]):
    """`x` and `out` are [outer, length, columns]."""

    x: Ptr
    out: Ptr
    outer: Word
    length: Word
    columns: Word
    job_outer: Word
    job_columns: Word
    column_blocks: Word


@dataclass(frozen=True)
class Cumulative(Template[Arguments[View, Length], Arguments[Pointer, Int]]):
    """With one lane, it walks down one column at a time, with its total in a register."""

    op: str

    @override
    def emit(self, f: Function, a: Arguments[Pointer, Int], job: Int, thread: Int) -> None:
        outer_block, column_block = divmod(job, a.column_blocks)
        first, column = outer_block * a.job_outer, column_block * a.job_columns
        width, size = (a.columns - column).at_most(a.job_columns), a.length * a.columns
        with f.loop(first, (first + a.job_outer).at_most(a.outer)) as outer:
            x, out = (start + (outer.index * size + column) for start in (a.x, a.out))
            walk = self._by_columns if f.lanes == 1 else self._by_rows
            # -0.0 is the sum that changes nothing, not even a zero's sign.
            walk(x, out, size, a.columns, width, x.vec(-0.0 if self.op == "Cumsum" else 1))

    def _next(self, total: Vec, x: Pointer, mask: Condition | None = None) -> Vec:
        if self.op == "Cumsum":
            return total + x.load(mask)
        return storage.rounded(total * x.load(mask), x.dtype)

    def _by_columns(
        self, x: Pointer, out: Pointer, size: Int, step: Int, width: Int, start: Vec
    ) -> None:
        with x.f.loop(0, width) as column, x.f.loop(column.index, size, step, [start]) as row:
            row.values = [self._next(row.values[0], x + row.index)]
            (out + row.index).store(row.values[0])

    def _by_rows(
        self, x: Pointer, out: Pointer, size: Int, step: Int, width: Int, start: Vec
    ) -> None:
        f, totals = x.f, x.f.stack(_MOST_COLUMNS, in_registers(x.dtype))
        with f.loop(0, width, f.lanes) as column:
            (totals + column.index).store(start)
        with f.loop(0, size, step) as row:

            def vector(at: Int, mask: Condition | None) -> None:
                total = self._next((totals + at).load(), x + (row.index + at), mask)
                (totals + at).store(total)
                (out + (row.index + at)).store(total, mask)

            each_vector(f, width, vector)


def accumulate(program: Program, op: str, x: View) -> View:
    """Along the middle axis of a dense `x`."""
    (outer, length, columns), out = x.shape, program.new(x.shape, x.dtype)
    lanes = 1 if hint(columns) <= 2 else program.target.lanes_for(x.dtype.itemsize)
    cost = x.size * MOVE_COST * 2
    jobs = program.wanted_jobs(cost)
    job_outer = even_share(outer, outer // jobs)
    # Threads that wrote narrow strips side by side would share cache lines.
    widest = larger(ceil_div(columns, ceil_div(jobs, outer)), 256)
    job_columns = even_share(columns, smaller(widest, _MOST_COLUMNS), lanes)
    blocks = ceil_div(columns, job_columns)
    arguments = Arguments(x, out, outer, length, columns, job_outer, job_columns, blocks)
    jobs = ceil_div(outer, job_outer) * blocks
    program.launch(Cumulative(op), arguments, lanes=lanes, jobs=jobs, cost=cost)
    return out
