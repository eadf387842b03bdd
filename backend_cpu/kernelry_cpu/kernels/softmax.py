"""Softmax."""

import math
from dataclasses import dataclass

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.folds import REDUCTIONS, Term, each_vector, fold_row
from kernelry_cpu.kernels.formulas import ABREAST
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.views import View
from kernelry_cpu.simd import vector_math
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Condition, Int, Pointer, Vec


def largest(f: Function, length: Int, term: Term) -> Vec:
    """This may miss a NaN, which reaches the sum of powers anyway."""
    return fold_row(f, (Vec.at_least, -math.inf), length, term, ways=2, levels=0)


def store_powers(f: Function, length: Int, x: Pointer, top: Vec, out: Pointer) -> Vec:
    """Write exp(x - top), and return its sum."""

    def power(at: Int, mask: Condition | None) -> Vec:
        y = vector_math.exp_of_negative((x + at).load(mask, -math.inf) - top)
        (out + at).store(y, mask)
        return y

    return fold_row(f, REDUCTIONS["Sum"], length, power, ways=ABREAST, levels=1)


@dataclass(frozen=True)
class SoftmaxRows:
    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        first = job * a.job_rows
        with f.loop(first, (first + a.job_rows).at_most(a.rows)) as row:
            x, out = (start + row.index * a.length for start in (a.x, a.out))
            top = largest(f, a.length, lambda at, mask: (x + at).load(mask))
            factor = 1.0 / store_powers(f, a.length, x, top, out)
            each_vector(
                f, a.length, lambda at, mask: (out + at).store((out + at).load(mask) * factor, mask)
            )


def softmax(program: Program, node: Node) -> View:
    x, axis = program[node.inputs["x"]], node.attrs["axis"]
    swap = list(range(len(x.shape)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    x = elementwise.dense(program, x.transposed(swap))
    out, length, cost = program.new(x.shape), x.shape[-1], x.size * 2 * elementwise.MOVE_COST
    rows = x.size // length
    job_rows = even_share(rows, rows // program.wanted_jobs(cost))
    sizes = {"length": length, "rows": rows, "job_rows": job_rows}
    program.launch(SoftmaxRows(), ceil_div(rows, job_rows), cost, x=x, out=out, **sizes)
    return out.transposed(swap)
