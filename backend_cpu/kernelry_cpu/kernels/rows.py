"""Formulas with reductions along the last axis, such as layer norm, a row at a time.

Each reduction is a pass over the row, which stays in the cache. Nothing between passes is stored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.folds import REDUCTIONS, each_vector, fold_row
from kernelry_cpu.kernels.formulas import LINES, Formula, Reference
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.views import Shape, View, merged_axes
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Condition, Int, Pointer, Vec


@dataclass(frozen=True)
class RowFormula:
    """`out = formula(operands)`. A job is some rows along the last of the leading axes.

    `views` is the result and then the operands; `strides` has each view's for each leading axis.
    """

    formula: Formula
    # For each view, whether it has a row of values. Otherwise it has one for the whole row.
    along: tuple[bool, ...]

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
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
        self.fixed = {("operand", i): p.broadcast() for i, p in enumerate(operands) if not along[i]}
        self._ways = formula.abreast
        for i, (name, reads) in enumerate(formula.lines):
            if name in REDUCTIONS:
                self.fixed["line", i] = self._reduced(name, reads[0])
            elif all(read in self.fixed for read in reads):
                self.fixed["line", i] = LINES[name](*[self.fixed[read] for read in reads])

    def _reduced(self, name: str, terms: Reference) -> Vec:
        total = fold_row(
            self._length.f,
            REDUCTIONS[name],
            self._length,
            lambda at, mask: self.at(terms, at, mask),
            ways=self._ways,
            levels=2 if name in ("Sum", "Mean") else 0,
        )
        return total / self._length.as_vec() if name == "Mean" else total

    def at(self, wanted: Reference, at: Int, mask: Condition | None) -> Vec:
        known = dict(self.fixed)

        def value(reference: Reference) -> Vec:
            if reference not in known:
                known[reference] = computed(*reference)
            return known[reference]

        def computed(kind: str, i: int) -> Vec:
            if kind == "operand":
                return (self._operands[i] + at).load(mask, 1.0)
            name, reads = self._lines[i]
            return LINES[name](*map(value, reads))

        return value(wanted)


def compute(
    program: Program, out: View, shape: Shape, formula: Formula, operands: Sequence[View]
) -> None:
    """The operands broadcast to `shape`. `out` is dense, with that shape or one value a row."""
    views = [elementwise.reshaped(program, out, (*shape[:-1], out.size // math.prod(shape[:-1])))]
    for view in operands:
        spaced = view.shape[-1:] > (1,) and view.strides[-1] not in (0, 1)
        views.append(elementwise.dense(program, view) if spaced else view)
    views = [view.broadcast(shape) for view in views]
    axes = merged_axes(shape[:-1], [view.leading(1) for view in views]) or [(1, (0,) * len(views))]
    lengths, strides = zip(*axes, strict=True)
    cost = math.prod(shape) * (elementwise.MOVE_COST + formula.length)
    job_rows = even_share(lengths[-1], math.prod(lengths) // program.wanted_jobs(cost))
    row_blocks = ceil_div(lengths[-1], job_rows)
    program.launch(
        RowFormula(formula, tuple(view.strides[-1] != 0 for view in views)),
        math.prod(lengths[:-1]) * row_blocks,
        cost,
        views=views,
        lengths=lengths,
        strides=strides,
        length=shape[-1],
        job_rows=job_rows,
        row_blocks=row_blocks,
    )
