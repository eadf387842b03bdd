"""Indices that are known only at run time, made safe for a gather.

Generated code cannot raise. So an index that is out of range becomes 0, the program runs to its
end, and the runtime raises the error from what this kernel reports.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np
from typing_extensions import override

from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share
from kernelry_cpu.program.lengths import Length, is_free
from kernelry_cpu.program.program import REPORT_COLUMNS, Program
from kernelry_cpu.program.views import Shape, View
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import INT64, UINT64
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Int
from kernelry_cpu.simd.vectors import Vec


class Arguments(NamedTuple, Generic[Ptr, Word]):
    indices: Ptr
    words: Ptr
    report: Ptr
    size: Word
    job_size: Word
    length: Word


@dataclass(frozen=True)
class CheckIndices(Template[Arguments[View, Length], Arguments[Pointer, Int]]):
    """`words = indices % length`. The last vector steps back, so there is at least a whole one."""

    @override
    def emit(self, f: Function, a: Arguments[Pointer, Int], job: Int, thread: Int) -> None:
        wide = INT64 if a.indices.dtype.kind == "i" else UINT64
        length, limits = Vec.of_int(a.length, wide), np.iinfo(wide)

        def wrapped(index: Vec) -> Vec:
            return (index < 0).select(index + length, index).astype(UINT64)

        first, extremes = job * a.job_size, [f.vec(limits.max, wide), f.vec(limits.min, wide)]
        with f.loop(first, (first + a.job_size).at_most(a.size), f.lanes, extremes) as loop:
            at = loop.index.at_most(a.size - f.lanes)
            index = (a.indices + at).load().astype(wide)
            word = wrapped(index)
            (a.words + at).store((word < length).select(word, word.like(0)).astype(a.words.dtype))
            loop.values = [loop.values[0].minimum(index), loop.values[1].maximum(index)]
        least, greatest = map(Vec.across_lanes, loop.values, (Vec.minimum, Vec.maximum))
        is_bad = Vec.of_condition(wrapped(least).maximum(wrapped(greatest)) >= length)
        for column, number in enumerate((is_bad, least, greatest)):
            (a.report + (job * REPORT_COLUMNS + column)).store_first(number.astype(INT64))


def checked(program: Program, indices: View, op: str, shape: Shape, axis: int) -> View:
    """Dense `indices` into `axis` of `shape`, as words."""
    words, size = program.new(indices.shape, program.target.word), indices.size
    lanes, cost = program.target.lanes_for(INT64.itemsize), size * MOVE_COST
    lanes = lanes if not is_free(size) and size >= lanes else 1
    job_size = even_share(size, size // program.wanted_jobs(cost), lanes)
    jobs = ceil_div(size, job_size)
    report = program.check(op, shape, axis, indices.dtype, jobs)
    arguments = Arguments(indices, words, report, size, job_size, shape[axis])
    program.launch(CheckIndices(), arguments, lanes=lanes, jobs=jobs, cost=cost)
    return words
