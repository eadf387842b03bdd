"""Lowering a node that a user's kernel takes."""

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise, foreign
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.program.views import View


def lower(lowering: Lowering, node: Node) -> list[View]:
    program = lowering.program
    inputs = [elementwise.dense(program, lowering[value]) for value in node.operands()]
    outputs = [lowering.new(value) for value in node.outputs]
    foreign.call(program, node.link.address, [*inputs, *outputs]).name = node.link.name
    return outputs
