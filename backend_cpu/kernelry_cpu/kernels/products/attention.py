"""softmax(formula(q @ k)) @ v in one kernel, whose scores never leave the cache.

    pack one head's keys and values into panels
    for block in the job's queries:
        scores = q[block] @ keys                        # the microkernel
        weights = exp(formula(scores) - row's largest)
        out[block] = weights @ values / row's sum       # the microkernel

Heads are read and written where they lie, and memory is linear in the keys. If it is causal, a
block stops at the last key that it sees, which halves the work. All of it is float32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple

from typing_extensions import override

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.formula import Formula
from kernelry_cpu.kernels.products import microkernel
from kernelry_cpu.kernels.products.reach import Reach, Span
from kernelry_cpu.kernels.reductions import softmax
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share, round_up
from kernelry_cpu.program.lengths import Length, divides, larger, smaller
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import Shape, View, merged_axes
from kernelry_cpu.simd import vector_math
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import FLOAT32
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.loops import fold_row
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
# Over more keys than the first, sums are taken in parts of the second, to keep their digits.
_MANY_KEYS, _PART = 8192, 1024
# Which queries get weights of 0, as exporters arrange for those that may see no key: none, those
# whose weights are NaN, or those marked by one more view. With "masked", a query gets a result
# of 0 if it has no key, or the mask is false or -inf for all of them.
Blanks = Literal["none", "nan", "marked", "masked"]


_WHOLE: Reach[View, Length] = Reach()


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
    reach: Reach[Ptr, Word]
    heads: Word


_Code = Arguments[Pointer, Int]


@dataclass(frozen=True)
class Attention(Template[Arguments[View, Length], _Code]):
    """A job is some queries of one head."""

    tile: Tile
    formula: Formula
    # For each operand, whether it has a value for each key.
    along: tuple[bool, ...]
    blanks: Blanks
    # Whether the rows of q and k, and those of v, end within a vector.
    ragged_depth: bool
    ragged_values: bool
    # The last query lines up with the last key, and none sees a later one.
    causal: bool = False
    many_keys: bool = False
    # Whether the last operand is a mask.
    has_mask: bool = False

    @override
    def emit(self, f: Function, a: _Code, job: Int, thread: Int) -> None:
        batch, part = divmod(job, a.parts)
        head = _Head(self, f, a, batch, thread)
        head.pack_keys()
        head.pack_values()
        # If causal, later queries take longer, so they start first.
        first = (a.parts - 1 - part if self.causal else part) * a.job_rows
        end, block = (first + a.job_rows).at_most(a.queries), _block_rows(self.tile)
        with f.loop(first, end, block) as loop:
            count = (end - loop.index).at_most(block)
            stop = head.span.stop(loop.index + count - 1).at_least(1)
            start = head.span.start(loop.index).at_most(stop - 1) // head.width * head.width
            for phase in (head.score, head.weigh, head.mix):
                phase(loop.index, count, f.integer(0) if a.reach.window is None else start, stop)


class _Head:
    """The code for one head. The number of keys is filled to vectors, `padded` to panels."""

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
        self.keys = a.scratch + thread * a.scratch_size
        self.values = self.keys + a.padded * a.padded_depth
        self.scores = _Matrix(self.keys + a.scores_offset, a.padded + _SKEW)
        # For each row of the block: its largest score, and later the reciprocal of its sum.
        self.factors = f.stack(_block_rows(kernel.tile), FLOAT32)
        row, self.index = divmod(batch, a.heads)
        self.span = Span.of(a.reach, kernel.causal, row, a.queries, a.keys)
        self.last_key = (self.span.filled - 1).at_least(0)

    def _filled(self, keys: Int) -> Int:
        return (keys + (self.f.lanes - 1)) // self.f.lanes * self.f.lanes

    def pack_keys(self) -> None:
        f, a = self.f, self.a
        with f.loop(0, (self.last_key // self.width + 1) * self.width, f.lanes) as keys:
            panel, lane = divmod(keys.index, self.width)
            into = self.keys + (panel * self.width * a.padded_depth + lane)
            rows = [self.k[(keys.index + i).at_most(self.last_key)] for i in range(f.lanes)]
            with f.loop(0, a.depth, f.lanes) as depth:
                mask = (a.depth - depth.index).first_lanes() if self.kernel.ragged_depth else None
                square = into + depth.index * self.width
                vectors = [(row + depth.index).load(mask) for row in rows]
                for i, y in enumerate(transposed(vectors, f.lanes)):
                    (square + i * self.width).store(y)

    def pack_values(self) -> None:
        f, a = self.f, self.a
        with (
            f.loop(0, self._filled(self.last_key + 1)) as key,
            f.loop(0, a.columns, self.width) as column,
        ):
            source = self.v[key.index.at_most(self.last_key)] + column.index
            into = self.values + (column.index * a.padded + key.index * self.width)
            for at, mask in self._vectors(column.index):
                y = (key.index < self.span.filled).select(
                    (source + at).load(mask), f.vec(0.0, FLOAT32)
                )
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
        in_parts: bool = False,
    ) -> None:
        """`count` rows times a panel."""
        f, (height, vectors) = self.f, self.kernel.tile
        with f.loop(0, count, height) as tile:
            # Rows past the end repeat the last one.
            rows = [(tile.index + r).at_most(count - 1) for r in range(height)]
            zeros, sources = [panel.vec(0)] * height * vectors, [source(row) for row in rows]
            if in_parts:
                with f.loop(0, depth, _PART, zeros) as part:
                    starts = [start + part.index for start in sources]
                    lines, length = (
                        panel + part.index * self.width,
                        (depth - part.index).at_most(_PART),
                    )
                    sums, _ = microkernel.accumulate(zeros, starts, lines, length, unroll)
                    part.values = [a + b for a, b in zip(part.values, sums, strict=True)]
                sums = part.values
            else:
                sums, _ = microkernel.accumulate(zeros, sources, panel, depth, unroll)
            for r, row in enumerate(rows):
                store(row, sums[r * vectors :][:vectors])

    def score(self, first: Int, count: Int, skipped: Int, keys: Int) -> None:
        """The block's queries see no key before `skipped`, which starts a panel."""
        f, a = self.f, self.a
        with f.loop(skipped, keys, self.width) as key:

            def store(row: Int, sums: list[Vec]) -> None:
                start = self.scores[row] + key.index
                for v, y in enumerate(sums):
                    (start + v * f.lanes).store(y)

            panel = self.keys + key.index * a.padded_depth
            unroll = 1 if self.kernel.ragged_depth else f.target.unroll
            self._multiply(count, lambda row: self.q[first + row], panel, a.depth, unroll, store)

    def weigh(self, first: Int, count: Int, skipped: Int, keys: Int) -> None:
        f, blanks, sinks = self.f, self.kernel.blanks, self.a.reach.sinks
        # In two loops, so that one row's powers need not wait for its largest score.
        with f.loop(0, count) as row:
            top = self._finish_scores(self.scores[row.index], first + row.index, skipped)
            if sinks is not None:
                top = top.at_least((sinks + self.index).broadcast())
            (self.factors + row.index).store_first(top)
        with f.loop(0, count) as row:
            scores, factor, query = (
                self.scores[row.index],
                self.factors + row.index,
                first + row.index,
            )
            seen, top = self._filled(self.span.stop(query)), factor.broadcast()
            total = softmax.store_powers(seen - skipped, scores + skipped, top, scores + skipped)
            if sinks is not None:
                total += vector_math.exp_of_negative((sinks + self.index).broadcast() - top)
            factor.store_first(1.0 / total)
            if self.kernel.causal or self.a.reach.lengths is not None:
                self._clear(scores, seen, self._filled(keys))
            if blanks == "masked":
                # A row with no key is empty, or all -inf, which has made its sum NaN.
                with f.when(~(total > 0).first()):
                    factor.store_first(self._has_a_key(query).select(total, total.like(0)))
            elif blanks != "none":
                with f.when(self._is_blank(query, total)):
                    factor.store_first(total.like(1))
                    self._clear(scores, f.integer(0), seen)

    def _clear(self, weights: Pointer, start: Int, stop: Int) -> None:
        with self.f.loop(start, stop, self.f.lanes, may_skip=True) as key:
            (weights + key.index).store(weights.vec(0))

    def _is_blank(self, query: Int, total: Vec) -> Condition:
        if self.kernel.blanks == "nan":
            return total.is_nan().first()
        return self.operands[-1][query].broadcast().is_true().first()

    def _has_a_key(self, query: Int) -> Condition:
        start, stop, zero = self.span.start(query), self.span.stop(query), self.f.vec(0.0, FLOAT32)
        if not self.kernel.has_mask:
            return Vec.of_int(stop - start, FLOAT32) > 0
        row = self.operands[-1][query] + (start if self.kernel.along[-1] else 0)

        def counts(at: Int, mask: Condition | None) -> Vec:
            x = (row + at).load(mask) if self.kernel.along[-1] else row.broadcast()
            return is_kept(x).select(zero.like(1), zero)

        return fold_row(stop - start, counts, Vec.at_least, zero) > 0

    def _finish_scores(self, scores: Pointer, query: Int, skipped: Int) -> Vec:
        """Apply the formula, fill the last vector up with -inf, and return the largest."""
        f, kernel, start = self.f, self.kernel, self.span.start(query)
        has_window = self.a.reach.window is not None
        pairs = zip(self.operands, kernel.along, strict=False)
        sources = [matrix[query] if along else matrix[query].broadcast() for matrix, along in pairs]

        def score(at: Int, mask: Condition | None) -> Vec:
            at += skipped
            operands = [(s + at).load(mask, 1) if isinstance(s, Pointer) else s for s in sources]
            y = kernel.formula.apply(operands, (scores + at).load())
            if has_window:
                y = (start - at).at_least(0).first_lanes().select(y.like(-math.inf), y)
            if mask is not None or kernel.formula.lines or has_window:
                (scores + at).store(
                    y if mask is None else mask.select(y, f.vec(-math.inf, FLOAT32))
                )
            return y

        return softmax.largest(self.span.stop(query) - skipped, score, FLOAT32)

    def mix(self, first: Int, count: Int, skipped: Int, keys: Int) -> None:
        f, a, kernel = self.f, self.a, self.kernel
        with f.loop(0, a.columns, self.width) as column:

            def store(row: Int, sums: list[Vec]) -> None:
                start, factor = (
                    self.out[first + row] + column.index,
                    (self.factors + row).broadcast(),
                )
                for (at, mask), total in zip(self._vectors(column.index), sums, strict=True):
                    y = total * factor
                    if kernel.blanks == "masked":
                        y = factor.equals(0).select(factor, y)
                    (start + at).store(y, mask)

            # Unrolled, this goes a few keys too far, where the weights are 0.
            panel = self.values + (column.index * a.padded + skipped * self.width)
            weights = _Matrix(self.scores.start + skipped, self.scores.row_stride).__getitem__
            self._multiply(
                count, weights, panel, keys - skipped, f.target.unroll, store, kernel.many_keys
            )


@dataclass
class _Matrix:
    start: Pointer
    row_stride: Int

    def __getitem__(self, row: Int) -> Pointer:
        return self.start + row * self.row_stride


def is_kept(mask: Vec) -> Condition:
    return mask.is_true() if mask.dtype.kind != "f" else mask.differs(-math.inf)


def _block_rows(tile: Tile) -> int:
    return round_up(_BLOCK_ROWS, tile.rows)


def attend(
    program: Program,
    out: View,
    qkv: Sequence[View],
    formula: Formula,
    operands: Sequence[View],
    blanks: Blanks | View,
    causal: bool = False,
    reach: Reach[View, Length] = _WHOLE,
    has_mask: bool = False,
) -> None:
    """q is [..., queries, depth], k [..., keys, depth] and v [..., keys, columns].

    The leading axes of each view count off the same batch, or have one matrix for all of it. The
    operands and `blanks` come from `spread`.
    """
    target = program.target
    q, k, v = (_batched(program, in_rows(program, view)) for view in qkv)
    views = [q, k, v, out, *(_batched(program, view) for view in operands)]
    (queries, depth), (keys, columns) = q.shape[-2:], v.shape[-2:]
    batch = math.prod(out.shape[:-2])
    tile = min(target.tiles, key=lambda tile: abs(tile.vectors - 2))
    width = tile.vectors * target.lanes
    padded, padded_depth = round_up(keys, width), round_up(depth, target.lanes)
    scores_offset = padded * (padded_depth + round_up(columns, width))
    scratch = program.per_thread(scores_offset + _block_rows(tile) * (padded + _SKEW), FLOAT32)
    scores = batch * (queries * keys - causal * smaller(queries, keys) * (queries - 1) // 2)
    multiply_adds = scores * (depth + columns)
    cost = multiply_adds + scores * MOVE_COST
    # Each part of a head packs it again, so the parts are few.
    parts = ceil_div(smaller(program.wanted_jobs(cost), 4 * program.threads), batch)
    job_rows = even_share(queries, larger(ceil_div(queries, parts), 2 * _BLOCK_ROWS), tile.rows)
    parts = ceil_div(queries, job_rows)
    along = tuple(view.strides[-1] != 0 for view in views[4:])
    if isinstance(blanks, View):
        views.append(_batched(program, blanks))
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
        reach=reach,
        heads=out.shape[-3] if len(out.shape) > 2 else 1,
    )
    ragged = not divides(target.lanes, depth), not divides(width, columns)
    template = Attention(tile, formula, along, blanks, *ragged, causal, keys > _MANY_KEYS, has_mask)
    step = program.launch(template, arguments, lanes=target.lanes, jobs=batch * parts, cost=cost)
    step.multiply_adds = multiply_adds
    step.detail = f"attention, {batch} x {queries} x {keys} x {depth}"


def _batch_axes(view: View) -> list[tuple[Length, Length]]:
    axes = [(length, steps[0]) for length, steps in merged_axes(view.shape[:-2], [view.leading(2)])]
    return axes[::-1] + [(1, 0)] * (_BATCH_AXES - len(axes))


def _batched(program: Program, view: View) -> View:
    return view if len(_batch_axes(view)) == _BATCH_AXES else elementwise.dense(program, view)


def in_rows(program: Program, view: View) -> View:
    is_ready = view.strides[-1] == 1 or view.shape[-1] == 1
    return view if is_ready else elementwise.dense(program, view)


def spread(program: Program, operand: View, scores: Shape) -> View:
    """An operand broadcast to the scores. One value may stand for a whole row."""
    if operand.shape and operand.strides[-1]:
        operand = in_rows(program, operand)
    return operand.broadcast(scores)
