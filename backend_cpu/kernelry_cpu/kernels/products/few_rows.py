"""Products of so few rows that packing the right-hand matrix would cost more than using it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from typing_extensions import override

from kernelry_cpu.kernels.epilogue import Destination, Epilogue, Output
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share
from kernelry_cpu.program.lengths import Length, is_free, smaller
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.loops import each_vector
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec

_MOST_ROWS = 4
# A longer sum of float32 is taken in parts by the packed product, to stay accurate.
_DEEPEST = 8192
# A job's sums stay on the stack, and in the first-level cache.
_MOST_COLUMNS = 2048
# The lines of the matrix that are read side by side.
_LINES = 4


class Arguments(NamedTuple, Generic[Ptr, Word]):
    a: Ptr
    a_strides: Sequence[Word]
    b: Ptr
    b_strides: Sequence[Word]
    bias: Ptr
    output: Output[Ptr, Word]
    rows: Word
    depth: Word
    columns: Word
    job_columns: Word
    blocks: Word


_Code = Arguments[Pointer, Int]


@dataclass(frozen=True)
class FewRows(Template[Arguments[View, Length], _Code]):
    """`out = epilogue(a @ b + bias)`, reading `b` in order. A job is some columns of one row."""

    epilogue: Epilogue
    # Whether `b` is contiguous along its depth, and not along its columns.
    transposed: bool

    @override
    def emit(self, f: Function, a: _Code, job: Int, thread: Int) -> None:
        job, row = divmod(job, a.rows)
        batch, block = divmod(job, a.blocks)
        first = block * a.job_columns
        count = (a.columns - first).at_most(a.job_columns)
        left = a.a + (batch * a.a_strides[0] + row * a.a_strides[1])
        right = a.b + (batch * a.b_strides[0] + first * a.b_strides[2])
        sums = f.stack(_MOST_COLUMNS + f.lanes, a.b.dtype)
        (_by_columns if self.transposed else _by_depth)(f, a, left, right, count, sums)
        start = (batch * a.rows + row) * a.columns

        def store(column: Int, mask: Condition | None) -> None:
            channel = first + column
            y, at = (sums + column).load(mask) + (a.bias + channel).load(mask), start + channel
            y = self.epilogue.apply(y, a.output.operands, at, channel, mask)
            (a.output.start + at).store(y, mask)

        each_vector(f, count, store)


def _by_depth(
    f: Function, a: _Code, left: Pointer, right: Pointer, count: Int, sums: Pointer
) -> None:
    with f.loop(0, count, f.lanes) as column:
        (sums + column.index).store(sums.vec(0))
    # Short lines side by side hide their order from the processor.
    lead = a.b_strides[1] * (2 * _LINES)
    middle = a.depth // _LINES * _LINES
    for start, stop, lines in ((0, middle, _LINES), (middle, a.depth, 1)):
        with f.loop(start, stop, lines, may_skip=True) as loop:
            steps = [loop.index + i for i in range(lines)]
            terms = [((left + k).broadcast(), right + k * a.b_strides[1]) for k in steps]

            def add(
                at: Int, mask: Condition | None, terms: list[tuple[Vec, Pointer]] = terms
            ) -> None:
                total = (sums + at).load()
                for x, line in terms:
                    (line + (at + lead)).prefetch(2)
                    total = x.multiply_add((line + at).load(mask), total)
                (sums + at).store(total)

            each_vector(f, count, add)


def _by_columns(
    f: Function, a: _Code, left: Pointer, right: Pointer, count: Int, sums: Pointer
) -> None:
    whole = a.depth // f.lanes * f.lanes
    with f.loop(0, count, _LINES) as block:
        # Columns past the end repeat the last one.
        columns = [(block.index + i).at_most(count - 1) for i in range(_LINES)]
        lines = [right + column * a.b_strides[2] for column in columns]

        def added(totals: list[Vec], at: Int, mask: Condition | None) -> list[Vec]:
            x, pairs = (left + at).load(mask), zip(lines, totals, strict=True)
            return [x.multiply_add((line + at).load(mask), total) for line, total in pairs]

        with f.loop(0, whole, f.lanes, [sums.vec(0)] * _LINES, may_skip=True) as loop:
            loop.values = added(loop.values, loop.index, None)
        totals = added(loop.values, whole, (a.depth - whole).first_lanes())
        for column, total in zip(columns, totals, strict=True):
            (sums + column).store_first(total.across_lanes(Vec.__add__))


def suits(rows: Length, b: View) -> bool:
    if is_free(rows) or rows > _MOST_ROWS or 1 not in {*b.strides[1:]}:
        return False
    return b.dtype.itemsize > 4 or b.shape[1] <= _DEEPEST


def multiply(program: Program, a: View, b: View, bias: View, destination: Destination) -> None:
    """`a` is [batch, rows, depth] with a contiguous depth, and `b` [batch or 1, depth, columns]."""
    (batch, rows, depth), columns = a.shape, b.shape[2]
    work = batch * rows * depth * columns
    cost = work * MOVE_COST // 2
    most = ceil_div(columns, ceil_div(program.wanted_jobs(cost), 4 * batch * rows))
    lanes = program.target.lanes_for(b.dtype.itemsize)
    job_columns = even_share(columns, smaller(most, _MOST_COLUMNS), lanes)
    blocks = ceil_div(columns, job_columns)
    arguments = Arguments(
        a=a,
        a_strides=a.strides[:2],
        b=b,
        b_strides=b.broadcast((batch, depth, columns)).strides,
        bias=bias,
        output=destination.output,
        rows=rows,
        depth=depth,
        columns=columns,
        job_columns=job_columns,
        blocks=blocks,
    )
    is_transposed = b.strides[2] != 1 or (columns == 1 and b.strides[1] == 1)
    template = FewRows(destination.epilogue, is_transposed)
    step = program.launch(template, arguments, lanes=lanes, jobs=batch * blocks * rows, cost=cost)
    step.multiply_adds, step.detail = work, f"{batch} x {rows} x {depth} x {columns}, not packed"
