"""Drop the nodes that no output depends on."""

from kernelry.graph.ir import Graph
from kernelry.graph.rewriting import live_nodes


def remove_dead(graph: Graph) -> Graph:
    return graph.replace(live_nodes(graph.nodes, graph.outputs))
