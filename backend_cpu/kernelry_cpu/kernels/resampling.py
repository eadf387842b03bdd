"""Entries along one axis, found by a table: picked as they are, or weighted and summed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from kernelry.graph import Node
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.impl.movement import check_indices
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.traversal import Access, Axis, TileCursor
from kernelry_cpu.kernels.views import View, merged_axes
from kernelry_cpu.simd import shuffles
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Condition, Int, Pointer, Vec

# Rows with fewer floats leave too much of a vector empty.
_SHORTEST_ROW = 4
Range = tuple[Int, Int]


@dataclass(frozen=True)
class Resample:
    """[outer, entries, rows, columns] of `x` and `out`. A job is a block of the first two axes."""

    taps: int
    weighted: bool
    # None if vectors lie along the columns. Otherwise they lie along the entries, in this way.
    across: Access | None

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        outer_block, entry_block = divmod(job, a.entry_blocks)
        first, start = outer_block * a.job_outer, entry_block * a.job_entries
        entries = start, (start + a.job_entries).at_most(a.count)
        with f.loop(first, (first + a.job_outer).at_most(a.outer)) as outer:
            x, out = a.x + outer.index * a.x_strides[0], a.out + outer.index * a.out_strides[0]
            if self.across:
                self._across(f, a, x, out, entries, self.across)
            else:
                f.either(a.columns >= f.lanes, partial(self._along, f, a, x, out, entries))

    def _along(
        self, f: Function, a: Arguments, x: Pointer, out: Pointer, entries: Range, whole: bool
    ) -> None:
        mask: Condition | None = None if whole else a.columns.first_lanes()
        last = (a.columns - f.lanes).at_least(0)
        with f.loop(*entries) as entry:
            cells = [a.count * tap + entry.index for tap in range(self.taps)]
            sources = [x + a.indices[cell] * a.x_strides[1] for cell in cells]
            weights = [(a.weights + cell).broadcast() for cell in cells if self.weighted]
            with f.loop(0, a.rows) as row:
                starts = [source + row.index * a.x_strides[2] for source in sources]
                into = out + (entry.index * a.out_strides[1] + row.index * a.out_strides[2])
                with f.loop(0, a.columns, f.lanes) as columns:
                    at = columns.index.at_most(last)
                    terms = [(start + at).load(mask) for start in starts]
                    (into + at).store(_total(terms, weights), mask)

    def _across(
        self, f: Function, a: Arguments, x: Pointer, out: Pointer, entries: Range, access: Access
    ) -> None:
        zero, last = f.integer(0), (a.count - f.lanes).at_least(0)
        result = TileCursor(f, access, 1, (zero, a.out_strides[1]), a.count)
        factors = TileCursor(f, access, 1, (zero, f.integer(1)), a.count)
        lanes = [
            lane if access == "rows" else (a.count - 1).at_most(lane) for lane in range(f.lanes)
        ]
        with f.loop(*entries, f.lanes) as loop:
            entry = loop.index.at_most(last)
            cells = [a.count * tap + entry for tap in range(self.taps)]
            offsets = [[a.indices[cell + i] * a.x_strides[1] for i in lanes] for cell in cells]
            weights = [factors.load(a.weights, cell)[0] for cell in cells if self.weighted]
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


def resample(program: Program, node: Node) -> View:
    """A Resample or a GatherV2. The host checks the indices, once if they are constant."""
    x, indices, axis = program[node.inputs["x"]], node.inputs["indices"], node.attrs["axis"]
    given_shape, length, bits = x.shape, x.shape[axis], program.target.word_bits
    weighted = "weights" in node.inputs
    taps, count = indices.shape if weighted else (1, math.prod(indices.shape))

    def as_words(array: Array) -> Array:
        check_indices(array, given_shape, axis, node.op)
        return (array.astype(np.int64).ravel() % length).astype(f"int{bits}")

    result = program.place_for(node.output)
    out = result.reshaped((*x.shape[:axis], count, *x.shape[axis + 1 :]))
    if out is None or not _in_four_axes(out, out, axis):
        result = program.new(result.shape)
        out = View.whole(result.buffer, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    x = x if _in_four_axes(x, out, axis) else elementwise.dense(program, x)
    (outer, _, rows, columns), strides = zip(*_in_four_axes(x, out, axis), strict=True)
    across: Access | None = None
    if columns < _SHORTEST_ROW or strides[3] != (1, 1):
        contiguous = out.strides[axis] == 1 and count >= program.target.lanes
        across = "rows" if contiguous else "scattered"

    cost = out.size * taps * elementwise.MOVE_COST
    jobs = program.wanted_jobs(cost)
    job_outer = even_share(outer, outer // jobs)
    step = program.target.lanes if across else 1
    job_entries = even_share(count, count // ceil_div(jobs, outer), step)
    weights = [elementwise.dense(program, program[node.inputs["weights"]])] if weighted else []
    table_size = taps * count * bits // 32
    program.launch(
        Resample(taps, weighted, across),
        ceil_div(outer, job_outer) * ceil_div(count, job_entries),
        cost,
        x=x,
        out=out,
        indices=program.laid_out(indices, (table_size,), ("words", length, bits), as_words),
        weights=weights[0] if weights else [],
        x_strides=[pair[0] for pair in strides],
        out_strides=[pair[1] for pair in strides],
        outer=outer,
        count=count,
        rows=rows,
        columns=columns,
        job_outer=job_outer,
        job_entries=job_entries,
        entry_blocks=ceil_div(count, job_entries),
    )
    return result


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
