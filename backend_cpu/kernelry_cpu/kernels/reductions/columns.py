"""A reduction down long columns, which reads its rows in order and keeps totals on the stack."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from typing_extensions import override

from kernelry_cpu.kernels.formula import COPY, Formula
from kernelry_cpu.kernels.reductions.combining import REDUCTIONS, neutral
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share
from kernelry_cpu.program.lengths import Length, is_free, smaller
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import in_registers
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.loops import combined, each_vector
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec

_ROWS_AT_ONCE = 8
# Longer columns are reduced in stages, which keeps rounding errors small and makes more jobs.
_MOST_ROWS = 512
_MOST_COLUMNS = 2048


class Arguments(NamedTuple, Generic[Ptr, Word]):
    """Operands of [outer, length, columns] give [outer, parts, columns]."""

    operands: Sequence[Ptr]
    # Each operand's, for the first two axes.
    strides: Sequence[Sequence[Word]]
    out: Ptr
    length: Word
    columns: Word
    parts: Word
    # A block is some columns of one part.
    blocks: Word
    job_blocks: Word
    block_columns: Word
    column_blocks: Word
    divisor: Word


_Code = Arguments[Pointer, Int]


@dataclass(frozen=True)
class ReduceColumns(Template[Arguments[View, Length], _Code]):
    op: str
    formula: Formula
    # For each operand, whether it has a value for each column.
    along: tuple[bool, ...]

    @override
    def emit(self, f: Function, a: _Code, job: Int, thread: Int) -> None:
        first = job * a.job_blocks
        with f.loop(first, (first + a.job_blocks).at_most(a.blocks)) as block:
            self._block(f, a, *divmod(block.index, a.column_blocks))

    def _block(self, f: Function, a: _Code, row: Int, block: Int) -> None:
        outer, part = divmod(row, a.parts)
        first, column = part * _MOST_ROWS, block * a.block_columns
        count = (a.length - first).at_most(_MOST_ROWS)
        width = (a.columns - column).at_most(a.block_columns)
        starts = [
            x + (outer * strides[0] + first * strides[1]) + (column if along else 0)
            for x, strides, along in zip(a.operands, a.strides, self.along, strict=True)
        ]
        out, dtype = a.out + (row * a.columns + column), in_registers(a.out.dtype)
        combine, totals = REDUCTIONS[self.op], f.stack(_MOST_COLUMNS, dtype)
        with f.loop(0, width, f.lanes) as loop:
            (totals + loop.index).store(totals.vec(neutral(self.op, dtype)))

        def take(start: Int, stop: Int, height: int) -> None:
            with f.loop(start, stop, height, may_skip=True) as turn:
                lines = [
                    [x + (turn.index + i) * s[1] for x, s in zip(starts, a.strides, strict=True)]
                    for i in range(height)
                ]

                def vector(at: Int, mask: Condition | None) -> None:
                    terms = [self._term(line, at, mask) for line in f.interleaved(lines)]
                    (totals + at).store(combine((totals + at).load(), combined(combine, terms)))

                each_vector(f, width, vector)

        done = f.integer(0)
        height = self.formula.interleave if self.formula.lines else _ROWS_AT_ONCE
        if height > 1:
            done = count // height * height
            take(f.integer(0), done, height)
        take(done, count, 1)

        def store(at: Int, mask: Condition | None) -> None:
            y = (totals + at).load()
            (out + at).store(y / Vec.of_int(a.divisor, dtype) if self.op == "Mean" else y, mask)

        each_vector(f, width, store)

    def _term(self, line: list[Pointer], at: Int, mask: Condition | None) -> Vec:
        pairs = zip(line, self.along, strict=True)
        return self.formula.apply(
            [(x + at).load(mask, 1) if along else x.broadcast() for x, along in pairs]
        )


def _spare_stages(length: Length) -> int:
    """A free length gets stages that it may not need, and so suits far longer columns too."""
    if not is_free(length):
        return 0
    return 4 if length.guards_for_speed() == "none" else 1


def reduce(program: Program, op: str, out: View, formula: Formula, operands: list[View]) -> None:
    """The operands are [outer, length, columns], with a last stride of 0 or 1. `out` is dense."""
    outer, length, columns = operands[0].shape
    divisor, spare = length, _spare_stages(length)
    while operands[0] is not out:
        parts, spare = ceil_div(length, _MOST_ROWS), spare - 1
        is_last = spare < 0 and parts == 1
        cost = outer * length * columns * (MOVE_COST + formula.length)
        totals = out if is_last else program.new((outer, parts, columns), in_registers(out.dtype))
        lanes = program.target.lanes_for(formula.widest(operands))
        wanted = ceil_div(columns, ceil_div(program.wanted_jobs(cost), outer * parts))
        block_columns = even_share(columns, smaller(wanted, _MOST_COLUMNS), lanes)
        column_blocks = ceil_div(columns, block_columns)
        blocks = outer * parts * column_blocks
        job_blocks = even_share(blocks, blocks // program.wanted_jobs(cost))
        arguments = Arguments(
            operands=operands,
            strides=[view.strides[:2] for view in operands],
            out=totals,
            length=length,
            columns=columns,
            parts=parts,
            blocks=blocks,
            job_blocks=job_blocks,
            block_columns=block_columns,
            column_blocks=column_blocks,
            divisor=divisor if is_last else 1,
        )
        template = ReduceColumns(op, formula, tuple(view.strides[2] != 0 for view in operands))
        jobs = ceil_div(blocks, job_blocks)
        program.launch(template, arguments, lanes=lanes, jobs=jobs, cost=cost)
        formula, operands, length = COPY, [totals], parts
