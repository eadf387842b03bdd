"""softmax(formula(q @ k)) @ v in one kernel, whose scores never leave the cache.

    pack one head's keys and values into panels
    for block in the job's queries:
        scores = q[block] @ keys                        # the microkernel
        weights = exp(formula(scores) - row's largest)
        out[block] = weights @ values / row's sum       # the microkernel

Heads are read and written where they lie. All of it is float32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple

from typing_extensions import override

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.formula import Formula
from kernelry_cpu.kernels.products import microkernel
from kernelry_cpu.kernels.reductions import softmax
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share, round_up
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View, merged_axes
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import FLOAT32
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.shuffles import transposed
from kernelry_cpu.simd.targets import LINE_BYTES, Tile
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec

# The queries whose scores are held at once.
_BLOCK_ROWS = 24
# Enough for a batch, groups of heads, and heads that share their keys.
_BATCH_AXES = 3
# Keeps rows of scores, which are a power of two apart, out of one set of the cache.
_SKEW = LINE_BYTES // FLOAT32.itemsize
# Which queries get weights of 0, as exporters arrange for those that may see no key: none, those
# whose weights are NaN, or those marked by one more view.
Blanks = Literal["none", "nan", "marked"]


class Arguments(NamedTuple, Generic[Ptr, Word]):
    # q, k, v, the result and the formula's operands, each a batch of matrices.
    views: Sequence[Ptr]
    # The length and stride of each one's leading axes, innermost first.
    batches: Sequence[Sequence[Sequence[Word]]]
    row_strides: Sequence[Word]
    scratch: Ptr
    scratch_size: Word
    scores_offset: Word
    queries: Word
    keys: Word
    padded: Word
    depth: Word
    padded_depth: Word
    columns: Word
    job_rows: Word
    parts: Word


_Code = Arguments[Pointer, Int]


@dataclass(frozen=True)
class Attention(Template[Arguments[View, int], _Code]):
    """A job is some queries of one head."""

    tile: Tile
    formula: Formula
    # For each operand, whether it has a value for each key.
    along: tuple[bool, ...]
    blanks: Blanks
    # Whether the rows of q and k, and those of v, end within a vector.
    ragged_depth: bool
    ragged_values: bool

    @override
    def emit(self, f: Function, a: _Code, job: Int, thread: Int) -> None:
        batch, part = divmod(job, a.parts)
        head = _Head(self, f, a, batch, thread)
        head.pack_keys()
        head.pack_values()
        first = part * a.job_rows
        end, block = (first + a.job_rows).at_most(a.queries), _block_rows(self.tile)
        with f.loop(first, end, block) as loop:
            count = (end - loop.index).at_most(block)
            head.score(loop.index, count)
            head.weigh(loop.index, count)
            head.mix(loop.index, count)


class _Head:
    """The code for one head. The number of keys is `filled` to vectors, `padded` to panels."""

    def __init__(self, kernel: Attention, f: Function, a: _Code, batch: Int, thread: Int) -> None:
        self.kernel, self.f, self.a = kernel, f, a
        self.width = kernel.tile.vectors * f.lanes
        matrices = []
        for start, axes, stride in zip(a.views, a.batches, a.row_strides, strict=True):
            rest = batch
            for length, step in axes:
                rest, index = divmod(rest, length)
                start += index * step
            matrices.append(_Matrix(start, stride))
        self.q, self.k, self.v, self.out, *self.operands = matrices
        self.filled = (a.keys + (f.lanes - 1)) // f.lanes * f.lanes
        self.keys = a.scratch + thread * a.scratch_size
        self.values = self.keys + a.padded * a.padded_depth
        self.scores = _Matrix(self.keys + a.scores_offset, a.padded + _SKEW)
        # For each row of the block: its largest score, and later the reciprocal of its sum.
        self.factors = f.stack(_block_rows(kernel.tile), FLOAT32)

    def pack_keys(self) -> None:
        f, a = self.f, self.a
        with f.loop(0, a.padded, f.lanes) as keys:
            panel, lane = divmod(keys.index, self.width)
            into = self.keys + (panel * self.width * a.padded_depth + lane)
            rows = [self.k[(keys.index + i).at_most(a.keys - 1)] for i in range(f.lanes)]
            with f.loop(0, a.depth, f.lanes) as depth:
                mask = (a.depth - depth.index).first_lanes() if self.kernel.ragged_depth else None
                square = into + depth.index * self.width
                vectors = [(row + depth.index).load(mask) for row in rows]
                for i, y in enumerate(transposed(vectors, f.lanes)):
                    (square + i * self.width).store(y)

    def pack_values(self) -> None:
        f, a = self.f, self.a
        with f.loop(0, self.filled) as key, f.loop(0, a.columns, self.width) as column:
            source = self.v[key.index.at_most(a.keys - 1)] + column.index
            into = self.values + (column.index * a.padded + key.index * self.width)
            for at, mask in self._vectors(column.index):
                y = (key.index < a.keys).select((source + at).load(mask), f.vec(0.0, FLOAT32))
                (into + at).store(y)

    def _vectors(self, column: Int) -> list[tuple[int, Condition | None]]:
        """The offset and mask of each vector in a panel of values."""
        remaining, ragged = self.a.columns - column, self.kernel.ragged_values
        offsets = range(0, self.width, self.f.lanes)
        return [(at, (remaining - at).first_lanes() if ragged else None) for at in offsets]

    def _multiply(
        self,
        count: Int,
        source: Callable[[Int], Pointer],
        panel: Pointer,
        depth: Int,
        unroll: int,
        store: Callable[[Int, list[Vec]], None],
    ) -> None:
        """`count` rows times a panel."""
        f, (height, vectors) = self.f, self.kernel.tile
        with f.loop(0, count, height) as tile:
            # Rows past the end repeat the last one.
            rows = [(tile.index + r).at_most(count - 1) for r in range(height)]
            zeros, sources = [panel.vec(0)] * height * vectors, [source(row) for row in rows]
            sums, _ = microkernel.accumulate(zeros, sources, panel, depth, unroll)
            for r, row in enumerate(rows):
                store(row, sums[r * vectors :][:vectors])

    def score(self, first: Int, count: Int) -> None:
        f, a = self.f, self.a
        with f.loop(0, a.padded, self.width) as key:

            def store(row: Int, sums: list[Vec]) -> None:
                start = self.scores[row] + key.index
                for v, y in enumerate(sums):
                    (start + v * f.lanes).store(y)

            panel = self.keys + key.index * a.padded_depth
            unroll = 1 if self.kernel.ragged_depth else f.target.unroll
            self._multiply(count, lambda row: self.q[first + row], panel, a.depth, unroll, store)

    def weigh(self, first: Int, count: Int) -> None:
        f = self.f
        # In two loops, so that one row's powers need not wait for its largest score.
        with f.loop(0, count) as row:
            top = self._finish_scores(self.scores[row.index], first + row.index)
            (self.factors + row.index).store_first(top)
        with f.loop(0, count) as row:
            scores, factor = self.scores[row.index], self.factors + row.index
            total = softmax.store_powers(self.filled, scores, factor.broadcast(), scores)
            factor.store_first(1.0 / total)
            if self.kernel.blanks != "none":
                with f.when(self._is_blank(first + row.index, total)):
                    factor.store_first(f.vec(1.0, FLOAT32))
                    with f.loop(0, self.filled, f.lanes) as key:
                        (scores + key.index).store(f.vec(0.0, FLOAT32))

    def _is_blank(self, query: Int, total: Vec) -> Condition:
        if self.kernel.blanks == "nan":
            return total.is_nan().first()
        return self.operands[-1][query].broadcast().is_true().first()

    def _finish_scores(self, scores: Pointer, query: Int) -> Vec:
        """Apply the formula, fill the last vector up with -inf, and return the largest."""
        f, a, kernel = self.f, self.a, self.kernel
        pairs = zip(self.operands, kernel.along, strict=False)
        sources = [matrix[query] if along else matrix[query].broadcast() for matrix, along in pairs]

        def score(at: Int, mask: Condition | None) -> Vec:
            operands = [(s + at).load(mask, 1) if isinstance(s, Pointer) else s for s in sources]
            y = kernel.formula.apply(operands, (scores + at).load())
            if mask is not None or kernel.formula.lines:
                (scores + at).store(
                    y if mask is None else mask.select(y, f.vec(-math.inf, FLOAT32))
                )
            return y

        return softmax.largest(a.keys, score, FLOAT32)

    def mix(self, first: Int, count: Int) -> None:
        f, a = self.f, self.a
        with f.loop(0, a.columns, self.width) as column:

            def store(row: Int, sums: list[Vec]) -> None:
                start, factor = self.out[first + row] + column.index, self.factors + row
                for (at, mask), y in zip(self._vectors(column.index), sums, strict=True):
                    (start + at).store(y * factor.broadcast(), mask)

            # Unrolled, this goes a few keys too far, where weights and values are 0.
            panel = self.values + column.index * a.padded
            self._multiply(count, self.scores.__getitem__, panel, a.keys, f.target.unroll, store)


@dataclass
class _Matrix:
    start: Pointer
    row_stride: Int

    def __getitem__(self, row: Int) -> Pointer:
        return self.start + row * self.row_stride


def _block_rows(tile: Tile) -> int:
    return round_up(_BLOCK_ROWS, tile.rows)


def attend(
    program: Program,
    out: View,
    qkv: Sequence[View],
    formula: Formula,
    operands: Sequence[View],
    blanks: Blanks | View,
) -> None:
    """q is [..., queries, depth], k [..., keys, depth] and v [..., keys, columns].

    The leading axes of each view count off the same batch, or have one matrix for all of it.
    """
    target = program.target
    q, k, v = (_readable(program, view, spread=False) for view in qkv)
    views = [q, k, v, out, *(_readable(program, view, spread=True) for view in operands)]
    (queries, depth), (keys, columns) = q.shape[-2:], v.shape[-2:]
    batch = math.prod(out.shape[:-2])
    tile = min(target.tiles, key=lambda tile: abs(tile.vectors - 2))
    width = tile.vectors * target.lanes
    padded, padded_depth = round_up(keys, width), round_up(depth, target.lanes)
    scores_offset = padded * (padded_depth + round_up(columns, width))
    scratch = program.per_thread(scores_offset + _block_rows(tile) * (padded + _SKEW), FLOAT32)
    multiply_adds = batch * queries * keys * (depth + columns)
    cost = multiply_adds + batch * queries * keys * MOVE_COST
    # Each part of a head packs it again, so the parts are few.
    parts = ceil_div(min(program.wanted_jobs(cost), 4 * program.threads), batch)
    job_rows = even_share(queries, max(ceil_div(queries, parts), 2 * _BLOCK_ROWS), tile.rows)
    parts = ceil_div(queries, job_rows)
    along = tuple(view.strides[-1] != 0 for view in views[4:])
    if isinstance(blanks, View):
        views.append(_readable(program, blanks, spread=True))
        blanks = "marked"
    arguments = Arguments(
        views=views,
        batches=[_batch_axes(view) for view in views],
        row_strides=[view.strides[-2] for view in views],
        scratch=scratch,
        scratch_size=scratch.shape[1],
        scores_offset=scores_offset,
        queries=queries,
        keys=keys,
        padded=padded,
        depth=depth,
        padded_depth=padded_depth,
        columns=columns,
        job_rows=job_rows,
        parts=parts,
    )
    template = Attention(tile, formula, along, blanks, depth != padded_depth, columns % width != 0)
    step = program.launch(template, arguments, lanes=target.lanes, jobs=batch * parts, cost=cost)
    step.multiply_adds = multiply_adds
    step.detail = f"attention, {batch} x {queries} x {keys} x {depth}"


def _batch_axes(view: View) -> list[tuple[int, int]]:
    axes = [(length, steps[0]) for length, steps in merged_axes(view.shape[:-2], [view.leading(2)])]
    return axes[::-1] + [(1, 0)] * (_BATCH_AXES - len(axes))


def _readable(program: Program, view: View, spread: bool) -> View:
    """If `spread`, one value may stand for a whole row."""
    in_rows = view.strides[-1] == 1 or view.shape[-1] == 1 or (spread and view.strides[-1] == 0)
    if in_rows and len(_batch_axes(view)) == _BATCH_AXES:
        return view
    return elementwise.dense(program, view)
