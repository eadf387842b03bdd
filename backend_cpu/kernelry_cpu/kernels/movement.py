"""Data movement. Most of it only changes a view, and whoever reads the view follows it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelry.graph import Node
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.impl.movement import check_indices
from kernelry_cpu.kernels import elementwise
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
    return elementwise.padded(program, x, attrs["paddings"], attrs["constant_value"])


def _concat(program: Program, node: Node) -> View:
    out, axis, start = program.new(node.output.shape), node.attrs["axis"], 0
    for value in node.inputs["tensors"]:
        elementwise.copy(program, out.along(axis, start, value.shape[axis]), program[value])
        start += value.shape[axis]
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
    """The indices must be known on the host, where they are checked."""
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
