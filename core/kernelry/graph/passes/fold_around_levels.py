"""Fold constants, but for the weights' Dequantize, which the passes after this one look for."""

from kernelry.graph.ir import Graph
from kernelry.graph.passes.fold_constants import folded
from kernelry.ops.quantized.levels import DEQUANTIZE


def fold_around_levels(graph: Graph) -> Graph:
    has_levels = any(node.op is DEQUANTIZE for node in graph.nodes)
    return folded(graph, DEQUANTIZE) if has_levels else graph
