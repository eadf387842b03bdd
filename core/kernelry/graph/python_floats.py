"""Arithmetic on a jitted function's Python floats alone, which stays on the host.

It is in float64, which a device may lack, and would split a compiled plan.
"""

from collections.abc import Callable, Sequence

from kernelry.engine.dtypes import float64
from kernelry.engine.scope import changed
from kernelry.engine.tensor import Tensor
from kernelry.graph.ir import Graph, Node, Schedule
from kernelry.graph.plan import Plan
from kernelry.ops.elementwise import ELEMENTWISE

Runner = Callable[[Sequence[Tensor]], list[Tensor]]


def plan_with_floats(graph: Graph, weak: Sequence[bool]) -> Runner:
    """A plan of `graph`, whose inputs are Python floats where `weak` says so."""
    known = {value for value, is_weak in zip(graph.inputs, weak, strict=True) if is_weak}
    on_host: list[Node] = []
    rest: list[Node] = []
    for node in graph.nodes:
        is_scalar = node.op in ELEMENTWISE and node.output.shape == ()
        if is_scalar and all(value in known or value.is_constant for value in node.operands()):
            known.update(value for value in node.outputs if value.dtype is float64)
            on_host.append(node)
        else:
            rest.append(node)
    if not on_host:
        return Plan(graph)
    results = [node.output for node in on_host]
    first = Schedule(Graph(graph.inputs, on_host, results), on_host)
    plan = Plan(Graph([*graph.inputs, *results], rest, graph.outputs))

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        with changed(backend="reference"):
            scalars = first.run(inputs)
        return plan([*inputs, *scalars])

    return run
