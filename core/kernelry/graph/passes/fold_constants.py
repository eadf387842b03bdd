"""Replace calls on constants by their results, unless that would grow the graph too much."""

from functools import partial

from kernelry.engine.data.spec import map_inputs
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Rewriter, rewrite


def fold_constants(graph: Graph) -> Graph:
    return folded(graph, None)


def folded(graph: Graph, spared: str | None) -> Graph:
    # Mostly there is nothing to do, and looking is cheaper than rewriting.
    if not any(all(value.is_constant for value in node.operands()) for node in graph.nodes):
        return graph
    return rewrite(graph, partial(_fold, spared))


def _fold(spared: str | None, node: Node, new: Rewriter) -> tuple[Value, ...] | None:
    if node.op is not spared and all(new.renamed(value).is_constant for value in node.operands()):
        return new.add(node.op, map_inputs(new.renamed, node.inputs), node.attrs)
    return None
