"""Softmax along rows."""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple

from typing_extensions import override

from kernelry_cpu.kernels.formula import INTERLEAVE
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share
from kernelry_cpu.program.lengths import Length
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd import vector_math
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import DType, in_registers
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.loops import Term, each_vector, fold_row
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec


def largest(length: Int, term: Term, dtype: DType) -> Vec:
    """This may miss a NaN, which reaches the sum of powers anyway."""
    return fold_row(length, term, Vec.at_least, length.f.vec(-math.inf, dtype), ways=2)


def store_powers(length: Int, x: Pointer, top: Vec, out: Pointer) -> Vec:
    """Write exp(x - top), and return its sum."""

    def power(at: Int, mask: Condition | None) -> Vec:
        y = vector_math.exp_of_negative((x + at).load(mask, -math.inf) - top)
        (out + at).store(y, mask)
        return y

    return fold_row(length, power, Vec.__add__, top.like(0), ways=INTERLEAVE, levels=1)


class Arguments(NamedTuple, Generic[Ptr, Word]):
    x: Ptr
    out: Ptr
    length: Word
    rows: Word
    job_rows: Word


@dataclass(frozen=True)
class Softmax(Template[Arguments[View, Length], Arguments[Pointer, Int]]):
    @override
    def emit(self, f: Function, a: Arguments[Pointer, Int], job: Int, thread: Int) -> None:
        first = job * a.job_rows
        with f.loop(first, (first + a.job_rows).at_most(a.rows)) as row:
            x, out = (start + row.index * a.length for start in (a.x, a.out))
            top = largest(a.length, lambda at, mask: (x + at).load(mask), out.dtype)
            factor = 1.0 / store_powers(a.length, x, top, out)
            each_vector(
                f, a.length, lambda at, mask: (out + at).store((out + at).load(mask) * factor, mask)
            )


def softmax(program: Program, x: View) -> View:
    """`x` is dense. The result for float16 is float32, since the powers are kept there."""
    out, length = program.new(x.shape, in_registers(x.dtype)), x.shape[-1]
    rows, cost = x.size // length, x.size * 2 * MOVE_COST
    job_rows = even_share(rows, rows // program.wanted_jobs(cost))
    lanes, jobs = program.target.lanes_for(x.dtype.itemsize), ceil_div(rows, job_rows)
    arguments = Arguments(x, out, length, rows, job_rows)
    program.launch(Softmax(), arguments, lanes=lanes, jobs=jobs, cost=cost)
    return out
