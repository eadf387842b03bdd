"""Building a new graph from an old one, with replacements written in ordinary ops."""

from collections.abc import Callable, Sequence
from typing import Any

from kernelry.engine.dispatch import as_tuple
from kernelry.engine.routing import Request
from kernelry.engine.spec import Inputs, each_input, map_inputs
from kernelry.engine.tensor import Tensor
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.tracing import Trace

# Folding may add at most this many bytes to what the call's inputs already take.
MAX_GROWTH = 1 << 20


class Rewriter(Trace):
    """Maps the old graph's values to tensors of the new graph.

    Ops that a rule calls on constants alone give constants, within `MAX_GROWTH`.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._tensors = {value: self.tensor_of(value) for value in graph.inputs}

    def __getitem__(self, old: Value) -> Tensor:
        return self.tensor_of(old) if old.is_constant else self._tensors[old]

    def __setitem__(self, old: Value, new: Tensor) -> None:
        self._tensors[old] = new

    def inputs_of(self, node: Node) -> dict[str, Any]:
        """The inputs of an old node, as tensors of the new graph."""
        return map_inputs(self.__getitem__, node.inputs)

    def keep(self, node: Node) -> Sequence[Tensor]:
        """Add an old node as it is, on the new graph's values, without folding it."""
        inputs = map_inputs(self.value_of, self.inputs_of(node))
        if inputs != node.inputs:
            node = Node(node.op, inputs, node.attrs, node.outputs)
        self.nodes.append(node)
        return [self.tensor_of(value) for value in node.outputs]

    def call(self, request: Request, inputs: Inputs) -> Sequence[Tensor]:
        if all(self.value_of(tensor).is_constant for tensor in each_input(inputs)):
            taken = sum(s.spec.nbytes for s in {t._storage for t in each_input(inputs)})
            if sum(spec.nbytes for spec in request.outputs) <= taken + MAX_GROWTH:
                folded = self.folded(request, inputs)
                if folded is not None:
                    return [self.tensor_of(Value(storage.spec, storage)) for storage in folded]
        return super().call(request, inputs)


# Returns a node's replacement (a tensor, or a tuple for several outputs), or None to keep it.
Rule = Callable[[Node, Rewriter], Any]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Offer each node to `rule`, in order. Nodes that end up unused are dropped."""
    rewriter = Rewriter(graph)
    with rewriter.recording():
        for node in graph.nodes:
            replacement = rule(node, rewriter)
            results = rewriter.keep(node) if replacement is None else as_tuple(replacement)
            for old, new in zip(node.outputs, results, strict=True):
                rewriter[old] = new
    outputs = [rewriter.value_of(rewriter[value]) for value in graph.outputs]
    return graph.replace(live_nodes(rewriter.nodes, outputs), outputs)


def live_nodes(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """The nodes that `outputs` depend on."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.operands())
            live.append(node)
    return live[::-1]
