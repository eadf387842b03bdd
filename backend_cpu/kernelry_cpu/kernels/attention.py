"""softmax(formula(q @ k)) @ v in one kernel, whose scores never leave the cache.

Heads are read and written where they lie. A job packs one head's keys and values into panels,
and then takes its queries a block at a time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise, softmax
from kernelry_cpu.kernels.attention_pattern import Match
from kernelry_cpu.kernels.formulas import Formula
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.spelling import Spelling
from kernelry_cpu.kernels.views import View, merged_axes
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.shuffles import transposed
from kernelry_cpu.simd.targets import LINE_FLOATS, Tile
from kernelry_cpu.simd.values import Condition, Int, Pointer, Vec

# The queries whose scores are held at once.
_BLOCK_ROWS = 24
# Enough for a batch, groups of heads, and heads that share their keys.
_BATCH_AXES = 3


@dataclass(frozen=True)
class Attention:
    """`views` are q, k, v, the result and the formula's operands, each a batch of matrices.

    `batches` has the (length, stride) of each one's leading axes, innermost first.
    """

    tile: Tile
    formula: Formula
    # For each operand, whether it has a value for each key.
    along: tuple[bool, ...]
    # Which queries get weights of 0, as exporters arrange for those that may see no key: "none",
    # those whose weights are "nan", or those "marked" by one more view.
    blanks: str
    # Whether the rows of q and k, and those of v, end within a vector.
    ragged_depth: bool
    ragged_values: bool

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        batch, part = divmod(job, a.parts)
        head = _Head(self, f, a, batch)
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

    def __init__(self, kernel: Attention, f: Function, a: Arguments, batch: Int) -> None:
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
        self.keys: Pointer = a.scratch + a.thread * a.scratch_size
        self.values = self.keys + a.padded * a.padded_depth
        self.scores = _Matrix(self.keys + a.scores_offset, a.padded + LINE_FLOATS)
        # For each row of the block: its largest score, and later the reciprocal of its sum.
        self.factors = f.stack(_block_rows(kernel.tile))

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
                y = (key.index < a.keys).select((source + at).load(mask), f.vec(0.0))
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
            sources = [source(row).opaque() for row in rows]
            with f.loop(0, depth, unroll, [panel, *[f.vec(0.0)] * height * vectors]) as loop:
                line, *sums = loop.values
                factors = [(start + loop.index).broadcasts(unroll) for start in sources]
                for u in range(unroll):
                    loaded = [(line + (u * vectors + v) * f.lanes).load() for v in range(vectors)]
                    for r, x in enumerate(map(next, factors)):
                        for v, y in enumerate(loaded):
                            sums[r * vectors + v] = x.multiply_add(y, sums[r * vectors + v])
                loop.values = [line + unroll * self.width, *sums]
            for r, row in enumerate(rows):
                store(row, loop.values[1 + r * vectors :][:vectors])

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
            total = softmax.store_powers(f, self.filled, scores, factor.broadcast(), scores)
            factor.store_first(1.0 / total)
            if self.kernel.blanks != "none":
                with f.when(self._is_blank(first + row.index, total)):
                    factor.store_first(f.vec(1.0))
                    with f.loop(0, self.filled, f.lanes) as key:
                        (scores + key.index).store(f.vec(0.0))

    def _is_blank(self, query: Int, total: Vec) -> Condition:
        if self.kernel.blanks == "nan":
            return total.is_nan().first()
        return (self.operands[-1][query].broadcast() > 0.0).first()

    def _finish_scores(self, scores: Pointer, query: Int) -> Vec:
        """Apply the formula, fill the last vector up with -inf, and return the largest."""
        f, a, kernel = self.f, self.a, self.kernel
        pairs = zip(self.operands, kernel.along, strict=False)
        sources = [matrix[query] if along else matrix[query].broadcast() for matrix, along in pairs]

        def score(at: Int, mask: Condition | None) -> Vec:
            operands = [(s + at).load(mask, 1.0) if isinstance(s, Pointer) else s for s in sources]
            y = kernel.formula.apply(operands, (scores + at).load())
            if mask is not None or kernel.formula.lines:
                (scores + at).store(y if mask is None else mask.select(y, f.vec(-math.inf)))
            return y

        return softmax.largest(f, a.keys, score)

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
    return ceil_div(_BLOCK_ROWS, tile.rows) * tile.rows


def lower(program: Program, match: Match) -> View:
    spelling = Spelling(program, lambda x, node: x.broadcast(node.output.shape), match.is_smooth)
    spelling.product_with_bias(match.first)
    for node in match.scoring:
        spelling.node(node)
    expression = spelling.finished((match.first, *match.scoring)[-1].output)
    qkv = []
    for value, swap in match.qkv:
        *batch, second_last, last = range(len(value.shape))
        view = program[value]
        qkv.append(view.transposed((*batch, last, second_last)) if swap else view)
    shape, layout = match.result.shape, match.layout
    out = program.new(tuple(shape[axis] for axis in layout))
    out = out.transposed([layout.index(axis) for axis in range(len(shape))])
    # A literal has no axes yet.
    operands = [x if x.shape else x.broadcast((1, 1)) for x in expression.operands]
    program.label = match.first.op
    blanks = match.blanks
    marks = blanks if isinstance(blanks, str) else _condition_of(program, blanks)
    _attend(program, out, qkv, expression.formula, operands, marks)
    return out


def _condition_of(program: Program, select: Node) -> View:
    return program[select.inputs["condition"]].broadcast(select.output.shape)


def _attend(
    program: Program,
    out: View,
    qkv: Sequence[View],
    formula: Formula,
    operands: Sequence[View],
    blanks: str | View,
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
    padded, padded_depth = _round_up(keys, width), _round_up(depth, target.lanes)
    scores_offset = padded * (padded_depth + _round_up(columns, width))
    scratch = program.per_thread(scores_offset + _block_rows(tile) * (padded + LINE_FLOATS))
    multiply_adds = batch * queries * keys * (depth + columns)
    cost = multiply_adds + batch * queries * keys * elementwise.MOVE_COST
    # Each part of a head packs it again, so the parts are few.
    parts = ceil_div(min(program.wanted_jobs(cost), 4 * program.threads), batch)
    job_rows = even_share(queries, max(ceil_div(queries, parts), 2 * _BLOCK_ROWS), tile.rows)
    parts = ceil_div(queries, job_rows)
    along = tuple(view.strides[-1] != 0 for view in views[4:])
    if isinstance(blanks, View):
        views.append(_readable(program, blanks, spread=True))
        blanks = "marked"
    program.launch(
        Attention(tile, formula, along, blanks, depth != padded_depth, columns % width != 0),
        batch * parts,
        cost,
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
    program.describe(multiply_adds, f"attention, {batch} x {queries} x {keys} x {depth}")


def _round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def _batch_axes(view: View) -> list[tuple[int, int]]:
    axes = [(length, steps[0]) for length, steps in merged_axes(view.shape[:-2], [view.leading(2)])]
    return axes[::-1] + [(1, 0)] * (_BATCH_AXES - len(axes))


def _readable(program: Program, view: View, spread: bool) -> View:
    """If `spread`, one value may stand for a whole row."""
    in_rows = view.strides[-1] == 1 or view.shape[-1] == 1 or (spread and view.strides[-1] == 0)
    if in_rows and len(_batch_axes(view)) == _BATCH_AXES:
        return view
    return elementwise.dense(program, view)
