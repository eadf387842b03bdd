"""Data movement. Most of it only changes a view, and whoever reads the view follows it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelry.graph import Node
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.impl.movement import check_indices
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.placement import border_before, parts_of
from kernelry_cpu.kernels.program import Program
from kernelry_cpu.kernels.views import View
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Int


def _reshape(program: Program, node: Node) -> View:
    return elementwise.reshaped(program, program[node.inputs["x"]], node.output.shape)


def _transpose(program: Program, node: Node) -> View:
    return program[node.inputs["x"]].transposed(node.attrs["perm"])


def _broadcast(program: Program, node: Node) -> View:
    return program[node.inputs["x"]].broadcast(node.output.shape)


def _slice(program: Program, node: Node) -> View:
    attrs = node.attrs
    return program[node.inputs["x"]].sliced(attrs["begin"], attrs["size"], attrs["strides"])


def _pad(program: Program, node: Node) -> View:
    x, attrs = program[node.inputs["x"]], node.attrs
    out = program.place_for(node.output)
    return elementwise.pad_into(program, out, x, attrs["paddings"], attrs["constant_value"])


def _concat(program: Program, node: Node) -> View:
    out = program.place_for(node.output)
    for value, part in parts_of(node, out):
        elementwise.copy(program, part, program[value])
    return out


def _with_borders(program: Program, node: Node, before: int) -> View:
    """A gather of three evenly spaced runs, of which the second is all of `x`."""
    x, out, axis = program[node.inputs["x"]], program.place_for(node.output), node.attrs["axis"]
    indices, after = node.inputs["indices"].constant, before + x.shape[axis]
    for start, stop in ((before, after), (0, before), (after, len(indices))):
        if count := stop - start:
            first, last = int(indices[start]), int(indices[stop - 1])
            run = x.along(axis, first, count, (last - first) // max(count - 1, 1))
            elementwise.copy(program, out.along(axis, start, count), run)
    return out


@dataclass(frozen=True)
class Gather:
    """[outer, length, row] to [outer, count, row]. A job is one of `outer`."""

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        whole = a.row // f.lanes * f.lanes
        mask = (a.row - whole).first_lanes()
        with f.loop(0, a.count) as entry:
            source = a.x + (job * a.length + a.indices[entry.index]) * a.row
            out = a.out + (job * a.count + entry.index) * a.row
            with f.loop(0, whole, f.lanes, may_skip=True) as column:
                (out + column.index).store((source + column.index).load())
            (out + whole).store((source + whole).load(mask), mask)


def _gather(program: Program, node: Node) -> View:
    """The indices are checked on the host: once if they are constant, else on each call."""
    if (before := border_before(node)) is not None:
        return _with_borders(program, node, before)
    x, indices, axis = program[node.inputs["x"]], node.inputs["indices"], node.attrs["axis"]
    length, count, bits = x.shape[axis], math.prod(indices.shape), program.target.word_bits

    def as_words(array: Array) -> Array:
        check_indices(array, x.shape, axis)
        return (array.astype(np.int64).ravel() % length).astype(f"int{bits}")

    out = program.new(node.output.shape)
    program.launch(
        Gather(),
        math.prod(x.shape[:axis]),
        out.size * elementwise.MOVE_COST,
        x=elementwise.dense(program, x),
        indices=program.laid_out(indices, (count * bits // 32,), ("words", length, bits), as_words),
        out=out,
        length=length,
        count=count,
        row=math.prod(x.shape[axis + 1 :]),
    )
    return out


MOVEMENTS: dict[str, Callable[[Program, Node], View]] = {
    "Reshape": _reshape,
    "Transpose": _transpose,
    "BroadcastTo": _broadcast,
    "Slice": _slice,
    "PadV2": _pad,
    "Concat": _concat,
    "GatherV2": _gather,
}
