"""Integers and truth values that enter a program become floats."""

from dataclasses import dataclass

import numpy as np

from kernelry.graph import Value
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.kernels.elementwise import MOVE_COST
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.views import View
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Int


@dataclass(frozen=True)
class Widen:
    # As NumPy's dtypes have them.
    kind: str
    itemsize: int

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        first = job * a.job_size
        end = (first + a.job_size).at_most(a.size)
        whole = end // f.lanes * f.lanes
        for start, stop, count in ((first, whole, f.lanes), (whole, end, 1)):
            with f.loop(start, stop, count, may_skip=True) as loop:
                y = a.x.integers(loop.index, count, 8 * self.itemsize, signed=self.kind == "i")
                y = y.at_most(1.0) if self.kind == "b" else y
                out = a.out + loop.index
                (out.store_first if count == 1 else out.store)(y)


def as_floats(program: Program, value: Value) -> View:
    """`value` is an input or a constant."""
    if value.is_constant:
        return program.laid_out(value, value.shape, "floats", _converted)
    out, dtype = program.new(value.shape), np.dtype(value.dtype)
    if size := out.size:
        cost = size * MOVE_COST
        job_size = even_share(size, size // program.wanted_jobs(cost), program.target.lanes)
        template, jobs = Widen(dtype.kind, dtype.itemsize), ceil_div(size, job_size)
        program.launch(
            template, jobs, cost, x=program[value], out=out, size=size, job_size=job_size
        )
    return out


def _converted(array: Array) -> Array:
    return array.astype(np.float32)
