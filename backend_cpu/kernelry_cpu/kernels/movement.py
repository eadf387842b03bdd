"""Data movement. Most of it only changes a view, and whoever reads the view follows it."""

from collections.abc import Callable

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.placement import parts_of
from kernelry_cpu.kernels.program import Program
from kernelry_cpu.kernels.resampling import resample
from kernelry_cpu.kernels.views import View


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


MOVEMENTS: dict[str, Callable[[Program, Node], View]] = {
    "Reshape": _reshape,
    "Transpose": _transpose,
    "BroadcastTo": _broadcast,
    "Slice": _slice,
    "PadV2": _pad,
    "Concat": _concat,
    "GatherV2": resample,
    "Resample": resample,
}
