"""Lowering TopK."""

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.top_k import top_k
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.program.views import View


def lower(lowering: Lowering, node: Node) -> list[View]:
    x = elementwise.dense(lowering.program, lowering[node.inputs["x"]])
    return list(top_k(lowering.program, x, node.attrs["k"], node.attrs["largest"]))
