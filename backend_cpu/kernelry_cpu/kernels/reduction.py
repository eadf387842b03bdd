"""A reduction over any axes, of a value or of a formula that is never stored."""

import math
from dataclasses import dataclass

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise, rows
from kernelry_cpu.kernels.folds import REDUCTIONS, combined, each_vector
from kernelry_cpu.kernels.formulas import COPY, LONG, Formula
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.views import Shape, View
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Condition, Int, Pointer, Vec

_ROWS_AT_ONCE = 8
# Longer columns are reduced in stages, which keeps rounding errors small and makes more jobs.
_MOST_ROWS = 512
_MOST_COLUMNS = 2048


@dataclass(frozen=True)
class ReduceColumns:
    """A formula of [outer, length, columns] to [outer, parts, columns].

    A piece is some columns of one part. `strides` has each operand's for the first two axes.
    """

    op: str
    formula: Formula
    # For each operand, whether it has a value for each column.
    along: tuple[bool, ...]

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        first = job * a.job_pieces
        with f.loop(first, (first + a.job_pieces).at_most(a.pieces)) as piece:
            self._piece(f, a, *divmod(piece.index, a.column_blocks))

    def _piece(self, f: Function, a: Arguments, row: Int, block: Int) -> None:
        outer, part = divmod(row, a.parts)
        first, column = part * _MOST_ROWS, block * a.job_columns
        count = (a.length - first).at_most(_MOST_ROWS)
        width = (a.columns - column).at_most(a.job_columns)
        starts: list[Pointer] = [
            x + (outer * strides[0] + first * strides[1]) + (column if along else 0)
            for x, strides, along in zip(a.operands, a.strides, self.along, strict=True)
        ]
        out: Pointer = a.out + (row * a.columns + column)
        (combine, neutral), totals = REDUCTIONS[self.op], f.stack(_MOST_COLUMNS)
        with f.loop(0, width, f.lanes) as loop:
            (totals + loop.index).store(f.vec(neutral))

        def take(start: Int, stop: Int, height: int) -> None:
            with f.loop(start, stop, height, may_skip=True) as turn:
                lines = [
                    [x + (turn.index + i) * s[1] for x, s in zip(starts, a.strides, strict=True)]
                    for i in range(height)
                ]

                def vector(at: Int, mask: Condition | None) -> None:
                    terms = [self._term(line, at, mask) for line in f.in_step(lines)]
                    (totals + at).store(combine((totals + at).load(), combined(combine, terms)))

                each_vector(f, width, vector)

        height = _ROWS_AT_ONCE // 2 if self.formula.lines else _ROWS_AT_ONCE
        done = count // height * height
        take(f.integer(0), done, height)
        take(done, count, 1)

        def store(at: Int, mask: Condition | None) -> None:
            total = (totals + at).load()
            (out + at).store(total / a.divisor.as_vec() if self.op == "Mean" else total, mask)

        each_vector(f, width, store)

    def _term(self, line: list[Pointer], at: Int, mask: Condition | None) -> Vec:
        pairs = zip(line, self.along, strict=True)
        return self.formula.apply(
            [(x + at).load(mask, 1.0) if along else x.broadcast() for x, along in pairs]
        )


def reduce(program: Program, node: Node) -> View:
    x, axes = program[node.inputs["x"]], node.attrs["axes"]
    return _reduce_view(program, node, x) if axes else x


def reduce_formula(program: Program, node: Node, formula: Formula, operands: list[View]) -> View:
    """`node`, whose input is the formula of `operands`."""
    shape = node.inputs["x"].shape
    sizes = _sizes(node)
    # The formula of a few long rows is better shared among all threads.
    is_shared = sizes and (sizes[2] > 1 or sizes[0] >= program.threads)
    if sizes and is_shared and _is_cheap_within(program, sizes, formula):
        views = [view.broadcast(shape).reshaped(sizes) for view in operands]
        inner = 2 if sizes[2] > 1 else 1
        readable = [view for view in views if view and view.strides[inner] in (0, 1)]
        if len(readable) == len(operands):
            return _launch(program, node, sizes, formula, readable)
    terms = program.new(shape)
    elementwise.compute(program, terms, formula, operands)
    return _reduce_view(program, node, terms)


def _is_cheap_within(program: Program, sizes: Shape, formula: Formula) -> bool:
    """A reduction writes its formula out many times, and narrow rows leave its lanes idle."""
    is_narrow = 2 * sizes[2 if sizes[2] > 1 else 1] <= program.target.lanes
    return formula.abreast > 1 and not (is_narrow and any(op in LONG for op, _ in formula.lines))


def _sizes(node: Node) -> Shape | None:
    """The input as [outer, length, columns], if it has elements and the axes are neighbours."""
    shape, axes = node.inputs["x"].shape, node.attrs["axes"]
    first, end = axes[0], axes[-1] + 1
    sizes = tuple(map(math.prod, (shape[:first], shape[first:end], shape[end:])))
    return sizes if 0 < sizes[1] == math.prod(shape[axis] for axis in axes) else None


def _reduce_view(program: Program, node: Node, x: View) -> View:
    sizes, axes = _sizes(node), node.attrs["axes"]
    if sizes is None or not x.is_dense:
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        sizes = (node.output.spec.size, math.prod(x.shape[axis] for axis in axes), 1)
        x = x.transposed([*kept, *axes])
    return _launch(program, node, sizes, COPY, [elementwise.reshaped(program, x, sizes)])


def _launch(
    program: Program, node: Node, sizes: Shape, formula: Formula, operands: list[View]
) -> View:
    out = program.new(node.output.shape)
    if sizes[2] > 1:
        _reduce_columns(program, node.op, out, sizes, formula, operands)
    else:
        lines = (*formula.lines, (node.op, (formula.result,)))
        whole = Formula(lines, ("line", len(lines) - 1))
        rows.compute(program, out, sizes[:2], whole, [view.leading(1) for view in operands])
    return out


def _reduce_columns(
    program: Program, op: str, out: View, sizes: Shape, formula: Formula, operands: list[View]
) -> None:
    outer, length, columns = sizes
    while operands[0] is not out:
        parts = ceil_div(length, _MOST_ROWS)
        cost = outer * length * columns * (elementwise.MOVE_COST + formula.length)
        totals = out if parts == 1 else program.new((outer, parts, columns))
        wanted = ceil_div(columns, ceil_div(program.wanted_jobs(cost), outer * parts))
        job_columns = even_share(columns, min(wanted, _MOST_COLUMNS), program.target.lanes)
        column_blocks = ceil_div(columns, job_columns)
        pieces = outer * parts * column_blocks
        job_pieces = even_share(pieces, pieces // program.wanted_jobs(cost))
        program.launch(
            ReduceColumns(op, formula, tuple(view.strides[2] != 0 for view in operands)),
            ceil_div(pieces, job_pieces),
            cost,
            operands=operands,
            strides=[view.strides[:2] for view in operands],
            out=totals,
            length=length,
            columns=columns,
            parts=parts,
            pieces=pieces,
            job_pieces=job_pieces,
            job_columns=job_columns,
            column_blocks=column_blocks,
            divisor=sizes[1] if parts == 1 else 1,
        )
        formula, operands, length = COPY, [totals], parts
