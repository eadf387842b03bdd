"""ArgMax and ArgMin for many lines at once, as in a segmentation. Positions come out as floats."""

import math
from dataclasses import dataclass

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.formulas import ABREAST
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.traversal import Access, TileCursor
from kernelry_cpu.kernels.views import Shape, View
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Int, Vec

POSITIONS = ("ArgMax", "ArgMin")
# NumPy is as fast along a longer line, unless many lie side by side.
_SHORT_LINE, _MANY_LINES = 64, 32
_EXACT_IN_A_FLOAT = 1 << 24


@dataclass(frozen=True)
class Positions:
    """Each lane follows one line. A job is some of the `lines` of one block."""

    op: str
    access: Access

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        block, part = divmod(job, a.parts)
        x, out = a.x + block * a.x_strides[0], a.out + block * a.out_strides[0]
        source, result = (
            TileCursor(f, self.access, 1, strides, a.lines)
            for strides in (a.x_strides, a.out_strides)
        )
        first, last = part * a.job_lines, (a.lines - f.lanes).at_least(0)
        with f.loop(first, (first + a.job_lines).at_most(a.lines), ABREAST * f.lanes) as turn:
            starts = [(turn.index + i * f.lanes).at_most(last) for i in range(ABREAST)]
            so_far = [source.load(x, start)[0] for start in starts] + [f.vec(0.0)] * ABREAST
            with f.loop(1, a.length, carry=so_far, may_skip=True) as loop:
                here, entry = loop.index.as_vec(), x + loop.index * a.step
                for i, start in enumerate(starts):
                    best, position = loop.values[i::ABREAST]
                    loop.values[i::ABREAST] = self._better(
                        best, position, source.load(entry, start)[0], here
                    )
            for start, position in zip(starts, loop.values[ABREAST:], strict=True):
                result.store(out, start, [position])

    def _better(self, best: Vec, position: Vec, x: Vec, here: Vec) -> tuple[Vec, Vec]:
        """The first of equals wins, and the first NaN beats all."""
        beats = (x > best if self.op == "ArgMax" else x < best) | (x.is_nan() & best.equals(best))
        return beats.select(x, best), beats.select(here, position)


def _sizes(shape: Shape, axes: Shape) -> Shape:
    parts = shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]
    return tuple(map(math.prod, parts))


def suits(shape: Shape, axes: Shape) -> bool:
    if not axes or 0 in shape or axes[-1] - axes[0] >= len(axes):
        return False
    _, length, columns = _sizes(shape, axes)
    return length <= _SHORT_LINE or (columns >= _MANY_LINES and length <= _EXACT_IN_A_FLOAT)


def positions(program: Program, node: Node) -> View:
    x, out = elementwise.dense(program, program[node.inputs["x"]]), program.new(node.output.shape)
    outer, length, columns = _sizes(x.shape, node.attrs["axes"])
    lanes, cost = program.target.lanes, x.size * elementwise.MOVE_COST
    # The length and the strides of the blocks, and then of the lines in a block.
    axes = [(outer, length * columns, columns), (columns, 1, 1)]
    (blocks, lines), x_strides, out_strides = zip(
        *axes[:: 1 if columns >= lanes else -1], strict=True
    )
    parts = ceil_div(program.wanted_jobs(cost), blocks)
    job_lines = even_share(lines, lines // parts, ABREAST * lanes)
    parts = ceil_div(lines, job_lines)
    program.launch(
        Positions(node.op, "rows" if columns >= lanes else "scattered"),
        blocks * parts,
        cost,
        x=x,
        out=out,
        x_strides=x_strides,
        out_strides=out_strides,
        lines=lines,
        length=length,
        step=columns,
        parts=parts,
        job_lines=job_lines,
    )
    return out
