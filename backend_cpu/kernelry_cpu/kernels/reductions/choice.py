"""Choosing the kernel for a reduction over any axes, of a formula that is never stored.

rows        vectors lie along the reduced axis      x[1000, 500].sum(1)
columns     they lie across it, and rows stream by  x[1000, 500].sum(0)
lanes       they lie across it, and it is short     x[1000, 3].sum(1)
"""

import math
from collections.abc import Sequence

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.formula import COPY, Formula
from kernelry_cpu.kernels.number import number
from kernelry_cpu.kernels.operations import LONG
from kernelry_cpu.kernels.reductions import columns, lanes, rows
from kernelry_cpu.kernels.reductions.combining import ARG_REDUCTIONS, neutral
from kernelry_cpu.program.jobs import ceil_div
from kernelry_cpu.program.lengths import Length, hint, is_free
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import Axis, Shape, View, merged_axes
from kernelry_cpu.simd.elements import DType, in_registers

# Combining the lanes of a line up to this long costs more than gathering its elements.
_SHORT_LINE = 12
# Lanes walk down this many rows as fast as they would stream by.
_FEW_ROWS = 32
# A lane adds its terms one by one, which is accurate enough for this many.
LONGEST_IN_A_LANE = 256
# A row of many parts of this length is shared among threads.
_PART, _MANY_PARTS = 1 << 15, 8


class Terms:
    """A formula of views that broadcast to `shape`."""

    def __init__(
        self, shape: Shape, dtype: DType, operands: Sequence[View], formula: Formula = COPY
    ) -> None:
        self.shape, self.dtype, self.formula = shape, dtype, formula
        self.views = [view.broadcast(shape) for view in operands]

    @staticmethod
    def of(view: View) -> "Terms":
        return Terms(view.shape, view.dtype, [view])

    def merged(self, axes: Sequence[int]) -> list[Axis]:
        picked = [view.transposed(axes) for view in self.views]
        return merged_axes(picked[0].shape, picked)

    def along(self, axes: Sequence[Axis]) -> "Terms":
        """The same terms, walked by other axes."""
        shape = tuple(length for length, _ in axes)
        views = [x.strided(shape, tuple(s[i] for _, s in axes)) for i, x in enumerate(self.views)]
        return Terms(shape, self.dtype, views, self.formula)

    def stored(self, program: Program) -> View:
        out = program.new(self.shape, self.dtype)
        elementwise.compute(program, out, self.formula, self.views)
        return out


def reduce(program: Program, op: str, out: View, terms: Terms, axes: Sequence[int]) -> None:
    """`out` is dense, and has elements."""
    count = math.prod(terms.shape[axis] for axis in axes)
    if count == 0:
        nothing = math.nan if op == "Mean" else neutral(op, out.dtype)
        elementwise.copy(program, out, program.filled(nothing, out.dtype))
        return
    unit = (1, (0,) * len(terms.views))
    kept = terms.merged([axis for axis in range(len(terms.shape)) if axis not in axes]) or [unit]
    reduced = terms.merged(axes) or [unit]
    terms = terms.along([*kept, *reduced])
    out = elementwise.reshaped(program, out, terms.shape[: len(kept)])
    is_long = (
        hint(count) >= _PART * _MANY_PARTS and hint(out.size) < _MANY_PARTS and _is_in_rows(terms)
    )
    if op in ARG_REDUCTIONS and len(reduced) > 1:
        in_order = elementwise.reshaped(program, terms.stored(program), (*out.shape, count))
        _reduce_last(program, op, out, Terms.of(in_order))
    elif op in ARG_REDUCTIONS or (len(reduced) == 1 and not is_long):
        _reduce_last(program, op, out, terms)
    else:
        _in_stages(program, op, out, terms, count)


def _in_stages(program: Program, op: str, out: View, terms: Terms, count: Length) -> None:
    """Partial results first: over the last of several axes, or over the parts of a long one."""
    partial_op, wide = "Sum" if op == "Mean" else op, in_registers(out.dtype)
    if len(terms.shape) > len(out.shape) + 1:
        partials = program.new(terms.shape[:-1], wide)
        reduce(program, partial_op, partials, terms, [len(terms.shape) - 1])
    else:
        partials = program.new((*out.shape, ceil_div(count, _PART)), wide)
        _reduce_parts(program, partial_op, partials, terms)
    totals = program.new(out.shape, wide) if op == "Mean" else out
    rest = range(len(out.shape), len(partials.shape))
    reduce(program, partial_op, totals, Terms.of(partials), rest)
    if op == "Mean":
        quotient = COPY.then("RealDiv", wide, ("operand", 1))
        elementwise.compute(program, out, quotient, [totals, number(program, count, wide)])


def _reduce_parts(program: Program, op: str, partials: View, terms: Terms) -> None:
    *outer, count = terms.shape
    whole, rest = divmod(count, _PART)
    formula = terms.formula.then(op, partials.dtype)
    for first, parts, length in ((0, whole, _PART), (whole, 1, rest)):
        shape = (*outer, parts, length)
        views = [
            x.strided(shape, (*x.strides[:-1], step * _PART, step), step * first * _PART)
            for x in terms.views
            for step in x.strides[-1:]
        ]
        out = partials.strided((*shape[:-1], 1), (*partials.strides, 0), first)
        if length and parts:
            rows.compute(program, out, shape, formula, views)


def _is_in_rows(terms: Terms) -> bool:
    return all(view.strides[-1] in (0, 1) for view in terms.views)


def _reduce_last(program: Program, op: str, out: View, terms: Terms) -> None:
    formula, views, length = terms.formula, terms.views, terms.shape[-1]
    width = program.target.lanes_for(formula.widest(views))
    in_columns = out.shape[-1] > 1 and all(view.strides[-2] in (0, 1) for view in views)
    in_columns &= len(out.shape) <= 2 and op not in ARG_REDUCTIONS
    if _suits_lanes(op, out, terms, width):
        lanes.reduce(program, op, out, formula, terms.dtype, views)
    elif _is_in_rows(terms) and (hint(length) >= width or not in_columns):
        column = out.strided((*out.shape, 1), (*out.strides, 0))
        rows.compute(program, column, terms.shape, formula.then(op, out.dtype), views)
    elif in_columns:
        # Narrow rows would leave most lanes of a long formula idle.
        if 2 * hint(out.shape[-1]) <= width and any(line.op in LONG for line in formula.lines):
            formula, views = COPY, [_stored_by_columns(program, terms)]
        shape = (out.size // out.shape[-1], out.shape[-1], length)
        views = [elementwise.reshaped(program, x, shape).transposed((0, 2, 1)) for x in views]
        columns.reduce(program, op, out, formula, views)
    else:
        _reduce_last(program, op, out, Terms.of(terms.stored(program)))


def _stored_by_columns(program: Program, terms: Terms) -> View:
    *outer, last_kept, reduced = range(len(terms.shape))
    swap = (*outer, reduced, last_kept)
    out = program.new(tuple(terms.shape[axis] for axis in swap), terms.dtype).transposed(swap)
    elementwise.compute(program, out, terms.formula, terms.views)
    return out


def _suits_lanes(op: str, out: View, terms: Terms, width: int) -> bool:
    axis, length = lanes.lane_axis(out, width), terms.shape[-1]
    if hint(out.shape[axis]) < width or (is_free(length) and op not in ARG_REDUCTIONS):
        return False
    large = [view for view in terms.views if not lanes.is_reused(view)]
    if any(view.strides[axis] not in (0, 1) for view in large):
        return hint(length) <= _SHORT_LINE or (op in ARG_REDUCTIONS and not _is_in_rows(terms))
    if op in ARG_REDUCTIONS:
        return True
    return length <= (_FEW_ROWS if large else LONGEST_IN_A_LANE)
