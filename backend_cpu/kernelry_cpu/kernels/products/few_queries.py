"""Attention for a query or two, as in decoding, which reads the keys and values where they lie.

    for each chunk of the keys, and the heads that share them:      # one step
        scores = formula(q @ keys[chunk].T)
        part[chunk] = exp(scores - top) @ values[chunk], with that top and the sum of the powers
    out = the parts, weighted by exp(top - the largest), over their sum     # another

So each key and value comes from memory once, and threads share even one head. This is known as
flash decoding. The chunks have one size, so the result does not depend on the threads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np
from typing_extensions import override

from kernelry_cpu.kernels.formula import Formula
from kernelry_cpu.kernels.products.attention import Blanks, is_kept
from kernelry_cpu.kernels.products.reach import Reach, Span
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share, round_up
from kernelry_cpu.program.lengths import Length
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd import shuffles, vector_math
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import FLOAT32
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.targets import LINE_BYTES
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec

_CHUNK = 48
# The heads that go through the keys together, and the elements of all their queries.
_MOST_HEADS, _MOST_ELEMENTS = 4, 512
_LOWEST = float(np.finfo(np.float32).min)
# After a part's sums of values: its top, its sum of powers, and whether it has a key.
_TOP, _TOTAL, _SEEN = range(3)


class Arguments(NamedTuple, Generic[Ptr, Word]):
    # q, k, v and the formula's operands, and their strides along the batch, the heads and the rows.
    views: Sequence[Ptr]
    strides: Sequence[Sequence[Word]]
    # [batch, heads, queries, chunks, a part]
    parts: Ptr
    reach: Reach[Ptr, Word]
    heads: Word
    shared: Word
    queries: Word
    keys: Word
    chunks: Word


@dataclass(frozen=True)
class AttendChunks(Template[Arguments[View, Length], Arguments[Pointer, Int]]):
    """A job is one chunk for one query of a few heads."""

    formula: Formula
    along: tuple[bool, ...]
    has_mask: bool
    causal: bool
    blanks: Blanks
    heads: int
    depth: int
    columns: int

    @override
    def emit(self, f: Function, a: Arguments[Pointer, Int], job: Int, thread: Int) -> None:
        job, query = divmod(job, a.queries)
        job, chunk = divmod(job, a.chunks)
        batch, first = divmod(job * self.heads, a.heads)
        span = Span.of(a.reach, self.causal, batch, a.queries, a.keys)
        size = _part_size(self.columns, f.lanes)
        start = span.start(query).at_least(chunk * _CHUNK)
        stop = span.stop(query).at_most((chunk + 1) * _CHUNK)

        def row_of(i: int, head: Int, row: Int) -> Pointer:
            strides = a.strides[i]
            return a.views[i] + (batch * strides[0] + head * strides[1] + row * strides[2])

        heads = [first + i for i in range(self.heads)]
        places = (
            ((batch * a.heads + head) * a.queries + query) * a.chunks + chunk for head in heads
        )
        parts = [a.parts + place * size for place in places]

        def attend(has_keys: bool) -> None:
            if not has_keys:
                for part in parts:
                    for at in range(0, size, f.lanes):
                        (part + at).store(part.vec(0))
                    (part + (size - f.lanes + _TOP)).store_first(part.vec(_LOWEST))
                return
            keys, values = (
                _Rows(row_of(i, first // a.shared, start), a.strides[i][2]) for i in (1, 2)
            )
            operands = [
                [
                    row_of(i, head, query) + (start if along else 0)
                    for i, along in enumerate(self.along, 3)
                ]
                for head in heads
            ]
            scores = [f.stack(_CHUNK, FLOAT32) for _ in heads]
            self._score(
                [row_of(0, head, query) for head in heads], keys, values, stop - start, scores
            )
            for own, given, part in zip(scores, operands, parts, strict=True):
                self._weigh(own, given, stop - start, part + (size - f.lanes))
            self._mix(scores, values, keys, stop - start, parts)

        f.either(start < stop, attend)

    def _score(
        self,
        queries: list[Pointer],
        keys: "_Rows",
        values: "_Rows",
        count: Int,
        scores: list[Pointer],
    ) -> None:
        f = count.f
        spans = _vectors(f, self.depth)
        factors = [[(q + at).load(mask) for at, mask in spans] for q in queries]
        with f.loop(0, count, f.lanes) as loop:

            def dots(first: int, size: int) -> list[Vec]:
                """For each head, the products with `size` keys, in as many groups of lanes."""
                if size > 1:
                    halves = dots(first, size // 2), dots(first + size // 2, size // 2)
                    return [
                        shuffles.summed_pair(x, y, size // 2) for x, y in zip(*halves, strict=True)
                    ]
                key = (loop.index + first).at_most(count - 1)
                values.prefetch(key, self.columns)
                loaded = [(keys[key] + at).load(mask) for at, mask in spans]
                totals = [own[0] * loaded[0] for own in factors]
                for i, y in enumerate(loaded[1:], 1):
                    totals = [
                        own[i].multiply_add(y, total)
                        for own, total in zip(factors, totals, strict=True)
                    ]
                return totals

            for own, y in zip(scores, dots(0, f.lanes), strict=True):
                (own + loop.index).store(y)

    def _weigh(self, scores: Pointer, operands: list[Pointer], count: Int, record: Pointer) -> None:
        f, zero = count.f, scores.vec(0)
        with f.loop(0, count, f.lanes, [zero.like(_LOWEST), zero]) as loop:
            mask, pairs = (count - loop.index).first_lanes(), zip(operands, self.along, strict=True)
            given = [
                (x + loop.index).load(mask, 1) if along else x.broadcast() for x, along in pairs
            ]
            y = mask.select(
                self.formula.apply(given, (scores + loop.index).load()), zero.like(-math.inf)
            )
            (scores + loop.index).store(y)
            counts = mask & is_kept(given[-1]) if self.has_mask else mask
            loop.values = [loop.values[0].at_least(y), counts.select(zero.like(1), loop.values[1])]
        top, seen = (x.across_lanes(Vec.at_least) for x in loop.values)
        with f.loop(0, count, f.lanes, [zero]) as loop:
            power = vector_math.exp_of_negative((scores + loop.index).load() - top)
            (scores + loop.index).store(power)
            loop.values = [loop.values[0] + power]
        total = loop.values[0].across_lanes(Vec.__add__)
        if self.blanks == "nan":
            with f.when(total.is_nan().first()), f.loop(0, count, f.lanes) as loop:
                (scores + loop.index).store(zero)
        for at, number in ((_TOP, top), (_TOTAL, total), (_SEEN, seen)):
            (record + at).store_first(number)

    def _mix(
        self,
        scores: list[Pointer],
        values: "_Rows",
        keys: "_Rows",
        count: Int,
        parts: list[Pointer],
    ) -> None:
        f = count.f
        spans, most = _vectors(f, self.columns), f.target.registers * 3 // 4 // self.heads
        for first in range(0, len(spans), most):
            own = spans[first : first + most]
            with f.loop(0, count, carry=[scores[0].vec(0)] * len(own) * self.heads) as key:
                if not first:
                    keys.prefetch(key.index + _CHUNK, self.depth)
                weights = [(each + key.index).broadcast() for each in scores]
                for i, (at, mask) in enumerate(own):
                    y, places = (values[key.index] + at).load(mask), slice(i, None, len(own))
                    key.values[places] = map(
                        Vec.multiply_add, weights, [y] * self.heads, key.values[places]
                    )
            for i, total in enumerate(key.values):
                (parts[i // len(own)] + own[i % len(own)][0]).store(total)


@dataclass(frozen=True)
class _Rows:
    start: Pointer
    stride: Int

    def __getitem__(self, row: Int) -> Pointer:
        return self.start + row * self.stride

    def prefetch(self, row: Int, length: int) -> None:
        """Each pass asks for what the next will read."""
        for at in range(0, length, LINE_BYTES // self.start.dtype.itemsize):
            (self[row] + at).prefetch(1)


def _vectors(f: Function, length: int) -> list[tuple[int, Condition | None]]:
    """The offset and the mask of each vector in a row."""
    return [
        (at, None if at + f.lanes <= length else f.integer(length - at).first_lanes())
        for at in range(0, length, f.lanes)
    ]


def _part_size(columns: int, lanes: int) -> int:
    return round_up(columns, lanes) + lanes


class Joining(NamedTuple, Generic[Ptr, Word]):
    parts: Ptr
    out: Ptr
    strides: Sequence[Word]
    sinks: Ptr | None
    heads: Word
    queries: Word
    chunks: Word
    rows: Word
    job_rows: Word


@dataclass(frozen=True)
class JoinChunks(Template[Joining[View, Length], Joining[Pointer, Int]]):
    blanks: Blanks
    columns: int

    @override
    def emit(self, f: Function, a: Joining[Pointer, Int], job: Int, thread: Int) -> None:
        with f.loop(job * a.job_rows, ((job + 1) * a.job_rows).at_most(a.rows)) as row:
            rest, query = divmod(row.index, a.queries)
            batch, head = divmod(rest, a.heads)
            out = a.out + (batch * a.strides[0] + head * a.strides[1] + query * a.strides[2])
            size = _part_size(self.columns, f.lanes)
            sink = None if a.sinks is None else (a.sinks + head).broadcast()
            self._row(a.parts + row.index * a.chunks * size, a.chunks * size, size, sink, out)

    def _row(self, parts: Pointer, end: Int, size: int, sink: Vec | None, out: Pointer) -> None:
        f, zero = parts.f, parts.vec(0)
        records, spans = parts + (size - f.lanes), _vectors(f, self.columns)
        with f.loop(0, end, size, [zero.like(_LOWEST) if sink is None else sink]) as loop:
            loop.values = [loop.values[0].at_least((records + loop.index + _TOP).broadcast())]
        top = loop.values[0].at_least(_LOWEST)
        total = zero if sink is None else vector_math.exp_of_negative(sink - top)
        with f.loop(0, end, size, [total, *[zero] * (1 + len(spans))]) as loop:
            own, powers, seen = (
                (records + loop.index + at).broadcast() for at in (_TOP, _TOTAL, _SEEN)
            )
            weight = vector_math.exp_of_negative(own - top)
            weight = weight.is_nan().select(zero, weight)  # after a score of infinity
            terms = [powers, seen, *((parts + loop.index + at).load() for at, _ in spans)]
            weights = [weight, zero.like(1), *[weight] * len(spans)]
            loop.values = [*map(Vec.multiply_add, weights, terms, loop.values)]
        total, seen, *sums = loop.values
        factor = (total > 0).select(1.0 / total, zero) if self.blanks == "nan" else 1.0 / total
        for (at, mask), y in zip(spans, sums, strict=True):
            y *= factor
            (out + at).store((seen > 0).select(y, zero) if self.blanks == "masked" else y, mask)


def attend(
    program: Program,
    out: View,
    qkv: Sequence[View],
    formula: Formula,
    operands: Sequence[View],
    blanks: Blanks,
    causal: bool,
    reach: Reach[View, Length],
    has_mask: bool,
) -> None:
    """All are [batch, heads, rows, columns], with contiguous rows. k and v may have fewer heads."""
    (batch, heads, queries, depth), (_, groups, keys, columns) = qkv[0].shape, qkv[2].shape
    depth = int(depth)
    columns = int(columns)
    shared = int(heads // groups)
    lanes = program.target.lanes
    most = max(1, min(_MOST_HEADS, _MOST_ELEMENTS // depth))
    together = max(n for n in range(1, most + 1) if shared % n == 0)
    rows, chunks, views = batch * heads * queries, ceil_div(keys, _CHUNK), [*qkv, *operands]
    parts = program.new((rows, chunks, _part_size(columns, lanes)), FLOAT32)
    along = tuple(view.strides[3] != 0 for view in operands)
    step = program.launch(
        AttendChunks(formula, along, has_mask, causal, blanks, together, depth, columns),
        Arguments(
            views,
            [x.strides[:3] for x in views],
            parts,
            reach,
            heads,
            shared,
            queries,
            keys,
            chunks,
        ),
        lanes=lanes,
        jobs=rows // together * chunks,
        cost=(rows + batch * groups * MOVE_COST) * keys * (depth + columns),
    )
    step.multiply_adds = rows * keys * (depth + columns)
    step.detail = f"attention, {batch * heads} x {queries} x {keys} x {depth}, not packed"
    job_rows = even_share(rows, rows // program.wanted_jobs(cost := parts.size * MOVE_COST))
    program.launch(
        JoinChunks(blanks, columns),
        Joining(parts, out, out.strides[:3], reach.sinks, heads, queries, chunks, rows, job_rows),
        lanes=lanes,
        jobs=ceil_div(rows, job_rows),
        cost=cost,
    )
