"""Replace nodes by their decompositions."""

from collections.abc import Callable, Mapping

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.spec import map_inputs
from kernelry.engine.errors import KernelryError
from kernelry.engine.execution.dispatch import as_tuple
from kernelry.engine.registry.ops import Decomposition, op_named
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Rewriter, live_nodes


def inline(graph: Graph, wanted: Callable[[Node], bool]) -> Graph:
    """Each wanted node gives way to its first decomposition that can be traced, if it has one."""
    found = {node: _inlined(node, wanted) for node in graph.nodes if wanted(node)}
    return spliced(graph, {node: pieces for node, pieces in found.items() if pieces})


def _inlined(node: Node, wanted: Callable[[Node], bool]) -> Graph | None:
    for parts in op_named(node.op).decompositions:
        if pieces := pieces_of(node, parts):
            return inline(pieces, lambda piece: piece.op != node.op and wanted(piece))
    return None


def pieces_of(node: Node, parts: Decomposition) -> Graph | None:
    """A graph on the node's own operands, with what derives from its weights folded."""
    new = Rewriter()
    try:
        with new.recording():
            results = parts.fn(new.inputs_of(node), node.attrs)
        outputs = [new.value_of(as_tensor(node.op, y)) for y in as_tuple(results)]
    except KernelryError:
        return None  # it reads data, or else dispatching it will say what is wrong
    if [value.spec for value in outputs] != [value.spec for value in node.outputs]:
        return None
    inputs = [value for value in dict.fromkeys(node.operands()) if not value.is_constant]
    return Graph(inputs, live_nodes(new.nodes, outputs), outputs)


def spliced(graph: Graph, pieces: Mapping[Node, Graph]) -> Graph:
    """`graph` with these graphs in place of their nodes. All other values stay the same objects."""
    if not pieces:
        return graph
    renamed: dict[Value, Value] = {}
    nodes = []
    for old in graph.nodes:
        for node in pieces[old].nodes if old in pieces else (old,):
            if not renamed.keys().isdisjoint(node.operands()):
                inputs = map_inputs(lambda value: renamed.get(value, value), node.inputs)
                node = Node(node.op, inputs, node.attrs, node.outputs)
            nodes.append(node)
        if old in pieces:
            results = [renamed.get(value, value) for value in pieces[old].outputs]
            renamed.update(zip(old.outputs, results, strict=True))
    outputs = [renamed.get(value, value) for value in graph.outputs]
    return graph.replace(live_nodes(nodes, outputs), outputs)
