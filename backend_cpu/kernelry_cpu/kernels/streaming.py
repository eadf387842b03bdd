"""Products of so few rows that packing the right-hand matrix would cost more than using it."""

from dataclasses import dataclass

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.folds import each_vector
from kernelry_cpu.kernels.formulas import Finish, Tail
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.views import View
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Condition, Int, Pointer, Vec

_MOST_ROWS = 4
# A longer sum is taken in parts by the packed product, to stay accurate.
_DEEPEST = 8192
# A job's sums stay on the stack, and in the first-level cache.
_MOST_COLUMNS = 2048
# The lines of the matrix that are read side by side.
_LINES = 4


@dataclass(frozen=True)
class Streamed:
    """`out = tail(a @ b + bias)`, reading `b` in order. A job is some columns of one row."""

    tail: Tail
    # Whether `b` is contiguous along its depth, and not along its columns.
    transposed: bool

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        job, row = divmod(job, a.rows)
        batch, block = divmod(job, a.blocks)
        first = block * a.job_columns
        count = (a.columns - first).at_most(a.job_columns)
        left = a.a + (batch * a.a_strides[0] + row * a.a_strides[1])
        right = a.b + (batch * a.b_strides[0] + first * a.b_strides[2])
        sums = f.stack(_MOST_COLUMNS + f.lanes)
        (_by_columns if self.transposed else _by_depth)(f, a, left, right, count, sums)
        start = (batch * a.rows + row) * a.columns

        def finish(column: Int, mask: Condition | None) -> None:
            channel = first + column
            y, at = (sums + column).load(mask) + (a.bias + channel).load(mask), start + channel
            (a.out + at).store(self.tail.apply(y, a.tail, at, channel, mask), mask)

        each_vector(f, count, finish)


def _by_depth(
    f: Function, a: Arguments, left: Pointer, right: Pointer, count: Int, sums: Pointer
) -> None:
    with f.loop(0, count, f.lanes) as column:
        (sums + column.index).store(f.vec(0.0))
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
                    total = x.multiply_add((line + at).load(mask), total)
                (sums + at).store(total)

            each_vector(f, count, add)


def _by_columns(
    f: Function, a: Arguments, left: Pointer, right: Pointer, count: Int, sums: Pointer
) -> None:
    whole = a.depth // f.lanes * f.lanes
    with f.loop(0, count, _LINES) as block:
        # Columns past the end repeat the last one.
        columns = [(block.index + i).at_most(count - 1) for i in range(_LINES)]
        lines = [right + column * a.b_strides[2] for column in columns]

        def added(totals: list[Vec], at: Int, mask: Condition | None) -> list[Vec]:
            x, pairs = (left + at).load(mask), zip(lines, totals, strict=True)
            return [x.multiply_add((line + at).load(mask), total) for line, total in pairs]

        with f.loop(0, whole, f.lanes, [f.vec(0.0)] * _LINES, may_skip=True) as loop:
            loop.values = added(loop.values, loop.index, None)
        totals = added(loop.values, whole, (a.depth - whole).first_lanes())
        for column, total in zip(columns, totals, strict=True):
            (sums + column).store_first(total.across_lanes(Vec.__add__))


def suits(rows: int, b: View) -> bool:
    return rows <= _MOST_ROWS and b.shape[1] <= _DEEPEST and 1 in b.strides[1:]


def multiply(program: Program, a: View, b: View, bias: View, finish: Finish) -> None:
    """`a` is [batch, rows, depth] with a contiguous depth, and `b` [batch or 1, depth, columns]."""
    (batch, rows, depth), columns = a.shape, b.shape[2]
    work = batch * rows * depth * columns
    cost = work * elementwise.MOVE_COST // 2
    most = ceil_div(columns, ceil_div(program.wanted_jobs(cost), 4 * batch * rows))
    job_columns = even_share(columns, min(most, _MOST_COLUMNS), program.target.lanes)
    blocks = ceil_div(columns, job_columns)
    program.launch(
        Streamed(finish.tail, b.strides[2] != 1 or (columns == 1 and b.strides[1] == 1)),
        batch * blocks * rows,
        cost,
        a=a,
        a_strides=a.strides[:2],
        b=b,
        b_strides=b.broadcast((batch, depth, columns)).strides,
        bias=bias,
        out=finish.out,
        tail=finish.operands,
        rows=rows,
        depth=depth,
        columns=columns,
        job_columns=job_columns,
        blocks=blocks,
    )
    program.describe(work, f"{batch} x {rows} x {depth} x {columns}, not packed")
