"""Replace calls on constants by their results, unless that would grow the graph too much."""

from kernelry.engine.tensor import Tensor
from kernelry.graph.ir import Graph, Node
from kernelry.graph.rewriting import Rewriter, rewrite


def fold_constants(graph: Graph) -> Graph:
    # Other passes start with this one, and mostly there is nothing left to do.
    if not any(all(value.is_constant for value in node.operands()) for node in graph.nodes):
        return graph
    return rewrite(graph, _fold)


def _fold(node: Node, new: Rewriter) -> Tensor | None:
    if all(new.renamed(value).is_constant for value in node.operands()):
        return new.repeat(node)
    return None
