"""Replace calls on constants by their results, unless that would grow the graph too much."""

from kernelry.engine.dispatch import dispatch
from kernelry.engine.spec import each_input
from kernelry.engine.tensor import Tensor
from kernelry.graph.ir import Graph, Node
from kernelry.graph.rewriting import Rewriter, rewrite


def fold_constants(graph: Graph) -> Graph:
    return rewrite(graph, _fold)


def _fold(node: Node, new: Rewriter) -> Tensor | None:
    inputs = new.inputs_of(node)
    if all(new.value_of(tensor).is_constant for tensor in each_input(inputs)):
        return dispatch(node.op, inputs, node.attrs)
    return None
