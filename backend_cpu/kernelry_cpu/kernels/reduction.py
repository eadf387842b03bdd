"""A reduction by itself, over any axes."""

import math
from dataclasses import dataclass

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise, rows
from kernelry_cpu.kernels.folds import REDUCTIONS, combined, each_vector
from kernelry_cpu.kernels.formulas import Formula
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.views import View
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Condition, Int, Pointer

_ROWS_AT_ONCE = 8
# Longer columns are reduced in stages, which keeps rounding errors small and makes more jobs.
_MOST_ROWS = 512
_MOST_COLUMNS = 2048


@dataclass(frozen=True)
class ReduceColumns:
    """[outer, length, columns] to [outer, parts, columns]. A piece is some columns of one part."""

    op: str

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        first = job * a.job_pieces
        with f.loop(first, (first + a.job_pieces).at_most(a.pieces)) as piece:
            self._piece(f, a, *divmod(piece.index, a.column_blocks))

    def _piece(self, f: Function, a: Arguments, row: Int, block: Int) -> None:
        outer, part = divmod(row, a.parts)
        first, column = part * _MOST_ROWS, block * a.job_columns
        count = (a.length - first).at_most(_MOST_ROWS)
        width = (a.columns - column).at_most(a.job_columns)
        x: Pointer = a.x + ((outer * a.length + first) * a.columns + column)
        out: Pointer = a.out + (row * a.columns + column)
        (combine, neutral), totals = REDUCTIONS[self.op], f.stack(_MOST_COLUMNS)
        with f.loop(0, width, f.lanes) as loop:
            (totals + loop.index).store(f.vec(neutral))

        def take(start: Int, stop: Int, height: int) -> None:
            with f.loop(start, stop, height, may_skip=True) as turn:
                lines = [x + (turn.index + i) * a.columns for i in range(height)]

                def vector(at: Int, mask: Condition | None) -> None:
                    terms = combined(combine, [(line + at).load(mask) for line in lines])
                    (totals + at).store(combine((totals + at).load(), terms))

                each_vector(f, width, vector)

        done = count // _ROWS_AT_ONCE * _ROWS_AT_ONCE
        take(f.integer(0), done, _ROWS_AT_ONCE)
        take(done, count, 1)

        def store(at: Int, mask: Condition | None) -> None:
            total = (totals + at).load()
            (out + at).store(total / a.divisor.as_vec() if self.op == "Mean" else total, mask)

        each_vector(f, width, store)


def reduce(program: Program, node: Node) -> View:
    x, axes, out = program[node.inputs["x"]], node.attrs["axes"], program.new(node.output.shape)
    if not axes:
        return x
    length = math.prod(x.shape[axis] for axis in axes)
    columns = math.prod(x.shape[axes[-1] + 1 :])
    if math.prod(x.shape[axes[0] : axes[-1] + 1]) != length or not x.is_dense or not length:
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        x, columns = x.transposed([*kept, *axes]), 1
    if columns == 1:
        x = elementwise.reshaped(program, x, (out.size, length))
        formula = Formula(((node.op, (("operand", 0),)),), ("line", 0))
        rows.compute(program, out, x.shape, formula, [x])
    else:
        _reduce_columns(program, node.op, x, out, length, columns)
    return out


def _reduce_columns(
    program: Program, op: str, x: View, out: View, length: int, columns: int
) -> None:
    outer, divisor = out.size // columns, length
    while x is not out:
        parts, cost = ceil_div(length, _MOST_ROWS), x.size * elementwise.MOVE_COST
        totals = out if parts == 1 else program.new((outer, parts, columns))
        wanted = ceil_div(columns, ceil_div(program.wanted_jobs(cost), outer * parts))
        job_columns = even_share(columns, min(wanted, _MOST_COLUMNS), program.target.lanes)
        column_blocks = ceil_div(columns, job_columns)
        pieces = outer * parts * column_blocks
        job_pieces = even_share(pieces, pieces // program.wanted_jobs(cost))
        program.launch(
            ReduceColumns(op),
            ceil_div(pieces, job_pieces),
            cost,
            x=x,
            out=totals,
            length=length,
            columns=columns,
            parts=parts,
            pieces=pieces,
            job_pieces=job_pieces,
            job_columns=job_columns,
            column_blocks=column_blocks,
            divisor=divisor if parts == 1 else 1,
        )
        x, length = totals, parts
