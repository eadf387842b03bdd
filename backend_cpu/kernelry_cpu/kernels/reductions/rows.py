"""Formulas with reductions along the last axis, a row at a time. A layer norm is three passes:

    mean = fold(x[i])
    scale = 1 / sqrt(fold((x[i] - mean) ** 2) + epsilon)
    out[i] = (x[i] - mean) * scale

The row stays in the cache, and each pass computes its terms afresh, so nothing else is stored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from typing_extensions import override

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.formula import Formula, Line, Reference
from kernelry_cpu.kernels.reductions.combining import ARG_REDUCTIONS, REDUCTIONS, beats, neutral
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share
from kernelry_cpu.program.lengths import Length, hint
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import Shape, View, merged_axes
from kernelry_cpu.simd import storage
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import INT32, INT64, in_registers
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.loops import Term, each_vector, fold_row
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec

# An argmax finds the best block of so many elements, and then searches that one.
_ARG_BLOCK = 1024
# From this length on, narrow elements fill whole registers, though more lanes take more code.
_LONG_ROW = 4096


class Arguments(NamedTuple, Generic[Ptr, Word]):
    # The result, and then the operands.
    views: Sequence[Ptr]
    # Of the leading axes; for each, each view's stride.
    lengths: Sequence[Word]
    strides: Sequence[Sequence[Word]]
    length: Word
    job_rows: Word
    row_blocks: Word


@dataclass(frozen=True)
class RowFormula(Template[Arguments[View, Length], Arguments[Pointer, Int]]):
    """`out = formula(operands)`. A job is some rows along the last of the leading axes."""

    formula: Formula
    # For each view, whether it has a row of values. Otherwise it has one for the whole row.
    along: tuple[bool, ...]

    @override
    def emit(self, f: Function, a: Arguments[Pointer, Int], job: Int, thread: Int) -> None:
        job, block = divmod(job, a.row_blocks)
        starts = a.views
        for length, strides in zip(a.lengths[:-1], a.strides, strict=False):
            job, index = divmod(job, length)
            starts = [start + index * s for start, s in zip(starts, strides, strict=True)]
        first = block * a.job_rows
        with f.loop(first, (first + a.job_rows).at_most(a.lengths[-1])) as loop:
            out, *operands = (
                p + loop.index * s for p, s in zip(starts, a.strides[-1], strict=True)
            )
            row = _Row(self.formula, operands, self.along[1:], a.length)
            result = self.formula.result
            if self.along[0]:
                each_vector(
                    f, a.length, lambda at, mask: (out + at).store(row.at(result, at, mask), mask)
                )
            else:
                out.store_first(row.fixed[result])


class _Row:
    """Making one emits the values that are `fixed` along the row."""

    def __init__(
        self, formula: Formula, operands: list[Pointer], along: Sequence[bool], length: Int
    ) -> None:
        self._lines, self._operands, self._length = formula.lines, operands, length
        self._ways = formula.interleave
        self.fixed: dict[Reference, Vec] = {
            ("operand", i): p.broadcast() for i, p in enumerate(operands) if not along[i]
        }
        for i, line in enumerate(formula.lines):
            if line.op in REDUCTIONS:
                self.fixed["line", i] = self._reduced(line)
            elif line.op in ARG_REDUCTIONS:
                self.fixed["line", i] = self._index(line)
            elif all(read in self.fixed or read[0] == "immediate" for read in line.reads):
                self.fixed["line", i] = line.apply([self.fixed.get(r, r[1]) for r in line.reads])

    def _terms(self, line: Line, start: Int | None = None) -> Term:
        return lambda at, mask: self.at(line.reads[0], at if start is None else start + at, mask)

    def _neutral(self, op: str, line: Line) -> Vec:
        kind, i = line.reads[0]
        dtype = in_registers((self._operands if kind == "operand" else self._lines)[i].dtype)
        return self._length.f.vec(neutral(op, dtype), dtype)

    def _reduced(self, line: Line) -> Vec:
        levels = 2 if line.op in ("Sum", "Mean") and line.dtype.kind == "f" else 0
        combine, start = REDUCTIONS[line.op], self._neutral(line.op, line)
        total = fold_row(self._length, self._terms(line), combine, start, self._ways, levels)
        if line.op == "Mean":
            total /= Vec.of_int(self._length, total.dtype)
        return storage.rounded(total, line.dtype)

    def _index(self, line: Line) -> Vec:
        f, op = self._length.f, ARG_REDUCTIONS[line.op]
        worst = self._neutral(op, line)
        with f.loop(0, self._length, _ARG_BLOCK, [worst, f.integer(0)]) as blocks:
            count = (self._length - blocks.index).at_most(_ARG_BLOCK)
            top = fold_row(
                count, self._terms(line, blocks.index), REDUCTIONS[op], worst, self._ways
            )
            best, start = blocks.values
            wins = beats(line.op, top, best).first()
            blocks.values = [wins.select(top, best), wins.select(blocks.index, start)]
        (best, start), nowhere = blocks.values, f.vec(_ARG_BLOCK, INT32)

        def place(at: Int, mask: Condition | None) -> Vec:
            x = self._terms(line, start)(at, mask)
            here = Vec.of_int(at, INT32) + Vec.lane_numbers(f, INT32)
            return (x.equals(best) | x.is_nan()).select(here, nowhere)

        offset = fold_row((self._length - start).at_most(_ARG_BLOCK), place, Vec.minimum, nowhere)
        return Vec.of_int(start, INT64) + offset.astype(INT64)

    def at(self, wanted: Reference, at: Int, mask: Condition | None) -> Vec:
        known = dict(self.fixed)

        def value(reference: Reference) -> Vec:
            if reference not in known:
                known[reference] = computed(*reference)
            return known[reference]

        def computed(kind: str, i: int) -> Vec:
            if kind == "operand":
                return (self._operands[i] + at).load(mask, 1)
            line = self._lines[i]
            return line.apply([r[1] if r[0] == "immediate" else value(r) for r in line.reads])

        return value(wanted)


def compute(
    program: Program, out: View, shape: Shape, formula: Formula, operands: Sequence[View]
) -> None:
    """The operands broadcast to `shape`. `out` has that shape, or a last axis of length 1."""
    views = [out]
    for view in operands:
        spaced = view.shape[-1:] > (1,) and view.strides[-1] not in (0, 1)
        views.append(elementwise.dense(program, view) if spaced else view)
    views = [view.broadcast(shape) for view in views]
    axes = merged_axes(shape[:-1], [view.leading(1) for view in views]) or [(1, (0,) * len(views))]
    lengths, strides = zip(*axes, strict=True)
    cost = math.prod(shape) * (MOVE_COST + formula.length)
    job_rows = even_share(lengths[-1], math.prod(lengths) // program.wanted_jobs(cost))
    row_blocks = ceil_div(lengths[-1], job_rows)
    # An argmax's result is in no loop, so it does not narrow the vectors.
    in_loops = Formula(tuple(line for line in formula.lines if line.op not in ARG_REDUCTIONS))
    widest, target = in_loops.widest(operands), program.target
    lanes = target.lanes * 4 // widest if hint(shape[-1]) >= _LONG_ROW else target.lanes_for(widest)
    program.launch(
        RowFormula(formula, tuple(view.strides[-1] != 0 for view in views)),
        Arguments(views, lengths, strides, shape[-1], job_rows, row_blocks),
        lanes=lanes,
        jobs=math.prod(lengths[:-1]) * row_blocks,
        cost=cost,
    )
