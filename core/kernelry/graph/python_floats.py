"""Arithmetic on a jitted function's Python floats alone, which stays on the host.

It is in float64, which a device may lack, and would split a compiled plan.
"""

from collections.abc import Callable, Sequence

from kernelry.engine.data.dtypes import float64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import as_python
from kernelry.graph.constants import can_evaluate
from kernelry.graph.ir import Graph, Node, Schedule, Value
from kernelry.graph.plans.plan import Plan
from kernelry.graph.support import request_of

Runner = Callable[[Sequence[Tensor]], list[Tensor]]


def plan_with_floats(graph: Graph, given: Sequence[bool], returned: Sequence[bool]) -> Runner:
    """A plan of `graph`, whose inputs and outputs are Python numbers where these two say so."""
    before = _leading(graph, given)
    after = _trailing(graph, returned, set(before))
    if not before and not after:
        return Plan(graph)
    inputs = [*graph.inputs, *(node.output for node in before)]
    made = {node.output for node in after}
    needed = [*graph.outputs, *(value for node in after for value in node.operands())]
    outputs = [value for value in dict.fromkeys(needed) if value not in made] if after else needed
    on_host = {*before, *after}
    first = Schedule(Graph(graph.inputs, before, inputs[len(graph.inputs) :]), before)
    plan = Plan(Graph(inputs, [node for node in graph.nodes if node not in on_host], outputs))
    last = Schedule(Graph(outputs, after, graph.outputs), after)

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        with as_python():
            scalars = first.run(tensors)
        results = plan([*tensors, *scalars])
        if not after:
            return results
        device = results[0].device
        with as_python():
            return [Tensor(y._storage, device) for y in last.run(results)]

    return run


def _is_scalar(node: Node) -> bool:
    if node.output.shape != () or node.traits.kind != "elementwise":
        return False
    # A user's op may have its only kernel on a device.
    return node.traits.built_in or can_evaluate(request_of(node))


def _leading(graph: Graph, given: Sequence[bool]) -> list[Node]:
    """The nodes that need nothing but Python numbers."""
    known = {value for value, is_weak in zip(graph.inputs, given, strict=True) if is_weak}
    nodes = []
    for node in graph.nodes:
        if _is_scalar(node) and all(x in known or x.is_constant for x in node.operands()):
            if node.output.dtype is float64 or node.output.dtype.kind in "bi":
                known.add(node.output)
            nodes.append(node)
    return nodes


def _trailing(graph: Graph, returned: Sequence[bool], taken: set[Node]) -> list[Node]:
    """The nodes in float64 that lead to nothing but Python numbers, such as a float's gradient."""
    wanted: set[Value] = {y for y, is_weak in zip(graph.outputs, returned, strict=True) if is_weak}
    nodes: dict[Node | None, None] = {None: None}  # None is the use as an output
    for node in reversed(graph.nodes):
        is_wanted = node.output in wanted and node.output.dtype is float64 and node not in taken
        if is_wanted and _is_scalar(node) and nodes.keys() >= set(graph.consumers(node.output)):
            wanted.update(node.operands())
            nodes[node] = None
    return [node for node in reversed(nodes) if node]
