"""Entries along one axis, found by a table: picked as they are, or weighted and summed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple

from typing_extensions import override

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.traversal import Access, TileCursor
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share
from kernelry_cpu.program.lengths import Length, hint, reaches, same
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import Axis, View, merged_axes
from kernelry_cpu.simd import shuffles
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec

# Rows with fewer elements leave too much of a vector empty.
_SHORTEST_ROW = 4
Range = tuple[Int, Int]


class Arguments(NamedTuple, Generic[Ptr, Word]):
    """`x` and `out` are [outer, entries, rows, columns], and the tables [taps, count]."""

    x: Ptr
    out: Ptr
    indices: Ptr
    weights: Ptr | None
    x_strides: Sequence[Word]
    out_strides: Sequence[Word]
    outer: Word
    entries: Word
    rows: Word
    columns: Word
    job_outer: Word
    job_entries: Word
    entry_blocks: Word


_Code = Arguments[Pointer, Int]


@dataclass(frozen=True)
class Gather(Template[Arguments[View, Length], _Code]):
    """A job is a block of the first two axes."""

    taps: int
    # None if vectors lie along the columns. Otherwise they lie along the entries, in this way.
    across: Access | None

    @override
    def emit(self, f: Function, a: _Code, job: Int, thread: Int) -> None:
        outer_block, entry_block = divmod(job, a.entry_blocks)
        first, start = outer_block * a.job_outer, entry_block * a.job_entries
        entries = start, (start + a.job_entries).at_most(a.entries)
        with f.loop(first, (first + a.job_outer).at_most(a.outer)) as outer:
            x, out = a.x + outer.index * a.x_strides[0], a.out + outer.index * a.out_strides[0]
            if self.across:
                self._across(f, a, x, out, entries, self.across)
            else:
                f.either(a.columns >= f.lanes, partial(self._along, f, a, x, out, entries))

    def _along(
        self, f: Function, a: _Code, x: Pointer, out: Pointer, entries: Range, whole: bool
    ) -> None:
        mask: Condition | None = None if whole else a.columns.first_lanes()
        last = (a.columns - f.lanes).at_least(0)
        with f.loop(*entries) as entry:
            cells = [a.entries * tap + entry.index for tap in range(self.taps)]
            sources = [x + a.indices[cell] * a.x_strides[1] for cell in cells]
            weights = [(a.weights + cell).broadcast() for cell in cells if a.weights is not None]
            with f.loop(0, a.rows) as row:
                starts = [source + row.index * a.x_strides[2] for source in sources]
                into = out + (entry.index * a.out_strides[1] + row.index * a.out_strides[2])
                with f.loop(0, a.columns, f.lanes) as columns:
                    at = columns.index.at_most(last)
                    terms = [(start + at).load(mask) for start in starts]
                    (into + at).store(_total(terms, weights), mask)

    def _across(
        self, f: Function, a: _Code, x: Pointer, out: Pointer, entries: Range, access: Access
    ) -> None:
        zero, last = f.integer(0), (a.entries - f.lanes).at_least(0)
        result = TileCursor(f, access, 1, (zero, a.out_strides[1]), a.entries)
        factors = TileCursor(f, access, 1, (zero, f.integer(1)), a.entries)
        lanes = [
            lane if access == "rows" else (a.entries - 1).at_most(lane) for lane in range(f.lanes)
        ]
        with f.loop(*entries, f.lanes) as loop:
            entry = loop.index.at_most(last)
            cells = [a.entries * tap + entry for tap in range(self.taps)]
            offsets = [[a.indices[cell + i] * a.x_strides[1] for i in lanes] for cell in cells]
            weights = [factors.load(a.weights, cell)[0] for cell in cells if a.weights is not None]
            with f.loop(0, a.rows) as row, f.loop(0, a.columns) as column:
                source, into = (
                    start + (row.index * strides[2] + column.index * strides[3])
                    for start, strides in ((x, a.x_strides), (out, a.out_strides))
                )
                terms = [shuffles.gathered([source + at for at in tap]) for tap in offsets]
                result.store(into, entry, [_total(terms, weights)])


def _total(terms: Sequence[Vec], weights: Sequence[Vec]) -> Vec:
    total = terms[0] * weights[0] if weights else terms[0]
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total = term.multiply_add(weight, total)
    return total


def gather(
    program: Program, place: View, x: View, axis: int, indices: View, weights: View | None
) -> View:
    """The result, in `place` if the kernel can write there. `indices` are words within range."""
    # The code is written for the number of taps, so a free one is fixed.
    taps, count = int(indices.shape[0]), indices.shape[1]
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    out = place.reshaped(shape)
    if out is None or not _in_four_axes(out, out, axis):
        place = program.new(place.shape, place.dtype)
        out = View.whole(place.buffer, shape)
    x = x if _in_four_axes(x, out, axis) else elementwise.dense(program, x)
    (outer, _, rows, columns), strides = zip(*_in_four_axes(x, out, axis), strict=True)
    lanes = program.target.lanes_for(x.dtype.itemsize)
    across: Access | None = None
    if hint(columns) < _SHORTEST_ROW or not same(strides[3], (1, 1)):
        across = "rows" if same(out.strides[axis], 1) and reaches(count, lanes) else "scattered"

    cost = out.size * taps * MOVE_COST
    jobs = program.wanted_jobs(cost)
    job_outer = even_share(outer, outer // jobs)
    job_entries = even_share(count, count // ceil_div(jobs, outer), lanes if across else 1)
    entry_blocks = ceil_div(count, job_entries)
    arguments = Arguments(
        x=x if weights else x.as_bits(),
        out=out if weights else out.as_bits(),
        indices=indices,
        weights=weights,
        x_strides=[pair[0] for pair in strides],
        out_strides=[pair[1] for pair in strides],
        outer=outer,
        entries=count,
        rows=rows,
        columns=columns,
        job_outer=job_outer,
        job_entries=job_entries,
        entry_blocks=entry_blocks,
    )
    jobs = ceil_div(outer, job_outer) * entry_blocks
    program.launch(Gather(taps, across), arguments, lanes=lanes, jobs=jobs, cost=cost)
    return place


def _in_four_axes(x: View, out: View, axis: int) -> list[Axis]:
    """One axis before the entries and two after, or nothing if the views need more."""
    before, after = (
        merged_axes(
            out.shape[part], [view._replace(strides=view.strides[part]) for view in (x, out)]
        )
        for part in (slice(axis), slice(axis + 1, None))
    )
    if len(before) > 1 or len(after) > 2:
        return []
    unit, entries = (1, (0, 0)), (out.shape[axis], (x.strides[axis], out.strides[axis]))
    return [[unit, *before][-1], entries, *[unit, unit, *after][-2:]]
