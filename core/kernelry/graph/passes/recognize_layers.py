"""Finding layers that are spelt out."""

from kernelry.graph.ir import Graph


def recognize_layers(graph: Graph) -> Graph:
    return graph
