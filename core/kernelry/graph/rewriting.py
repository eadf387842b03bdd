"""Building a new graph from an old one, with replacements written in ordinary ops."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from typing_extensions import override

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.spec import Attrs, Inputs, each_input, map_inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ShapeError
from kernelry.engine.execution.dispatch import as_tuple
from kernelry.engine.execution.routing import Request
from kernelry.engine.registry.ops import op_named
from kernelry.graph import constants
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.tracing import Trace

# Folding may add at most this many elements to those that the call's inputs already hold.
MAX_GROWTH = 1 << 18

_spec_of, _storage_of = attrgetter("spec"), attrgetter("_storage")


class Rewriter(Trace):
    """Maps the old graph's values to tensors of the new graph.

    Ops that a rule calls on constants alone give constants, within `MAX_GROWTH`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._renamed: dict[Value, Value] = {}

    def __getitem__(self, old: Value) -> Tensor:
        return self.tensor_of(self.renamed(old))

    def renamed(self, old: Value) -> Value:
        """What stands for `old` in the new graph."""
        return self._renamed.get(old, old)

    def inputs_of(self, node: Node) -> dict[str, Any]:
        """The inputs of an old node, as tensors of the new graph."""
        return map_inputs(self.__getitem__, node.inputs)

    def constant(self, array: Array, dtype: DType) -> Tensor:
        """A constant that a pass has computed. Equal ones share a storage, in all graphs."""
        return Tensor(constants.interned(np.asarray(array, dtype)), self._backend)

    def repeat(self, node: Node, attrs: Attrs | None = None, /, **inputs: Tensor) -> Tensor:
        """Call an old node's kernel again, with some attributes and inputs changed."""
        values = map_inputs(self.renamed, node.inputs) | map_inputs(self.value_of, inputs)
        if len(values) > len(node.inputs):
            values = op_named(node.op).bind_inputs(values, lambda value: value)
        result: Tensor = self._tensors(self.add(node.op, values, {**node.attrs, **(attrs or {})}))
        return result

    def add(self, op: str, inputs: Inputs, attrs: Attrs) -> tuple[Value, ...]:
        """Call a kernel on values of the new graph, without the cost of making tensors."""
        request = Request.remembered(op, map_inputs(_spec_of, inputs), attrs)
        op, outputs = request.op.name, request.outputs
        if all(v.is_constant for v in each_input(inputs)) and constants.can_evaluate(request):
            held = sum(s.spec.size for s in map(_storage_of, set(each_input(inputs))))
            if sum(spec.size for spec in outputs) <= held + MAX_GROWTH:
                folded = constants.fold(op, map_inputs(_storage_of, inputs), attrs, outputs)
                return tuple([self._constants.setdefault(s, Value(s.spec, s)) for s in folded])
        node = Node(op, inputs, attrs, tuple(map(Value, outputs)))
        self.nodes.append(node)
        return node.outputs

    @override
    def _intercept(self, name: str, inputs: Inputs, attrs: Attrs) -> Any:
        return self._tensors(self.add(name, map_inputs(self.value_of, inputs), attrs))

    def _tensors(self, values: tuple[Value, ...]) -> Any:
        return self.tensor_of(values[0]) if len(values) == 1 else tuple(map(self.tensor_of, values))

    def _keep(self, node: Node) -> None:
        if not self._renamed.keys().isdisjoint(node.operands()):
            node = Node(node.op, map_inputs(self.renamed, node.inputs), node.attrs, node.outputs)
        self.nodes.append(node)

    def _replace(self, node: Node, replacement: Any) -> None:
        values = [
            each if isinstance(each, Value) else self.value_of(as_tensor("rewrite", each))
            for each in as_tuple(replacement)
        ]
        if [value.spec for value in values] != [value.spec for value in node.outputs]:
            have, need = (", ".join(str(v.spec) for v in each) for each in (values, node.outputs))
            raise ShapeError(
                f"rewrite: the rule replaced a {node.op} that gives {need} with "
                f"{have or 'nothing'}. Return the same shapes and dtypes, or None to keep the node."
            )
        self._renamed.update(zip(node.outputs, values, strict=True))


# Returns a node's replacement (a tensor, or a tuple for several outputs), or None to keep it.
Rule = Callable[[Node, Rewriter], Any]
Replacement = Callable[[Rewriter], Tensor | Value]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """A graph in which each node is replaced by `rule(node, new)`, unless that is None.

    The rule computes with ordinary ops, on the tensors that `new[value]` gives for the values
    of `graph` made so far. Nodes that end up unused are dropped.
    """
    rewriter = Rewriter()
    with rewriter.recording():
        for node in graph.nodes:
            replacement = rule(node, rewriter)
            if replacement is None:
                rewriter._keep(node)
            else:
                rewriter._replace(node, replacement)
    outputs = [rewriter.renamed(value) for value in graph.outputs]
    return graph.replace(live_nodes(rewriter.nodes, outputs), outputs)


def replace_matches(graph: Graph, matches: Mapping[Node, Replacement]) -> Graph:
    """`rewrite`, for a pass that has already found its nodes and what makes their replacements."""
    if not matches:
        return graph
    return rewrite(graph, lambda node, new: matches[node](new) if node in matches else None)


def live_nodes(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """The nodes that `outputs` depend on."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.operands())
            live.append(node)
    return live[::-1]
