"""Quantized levels that only become floats again stay floats: Cast(Cast(x)) = x if x fits."""

import numpy as np

from kernelry.graph import constants
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Replacement, replace_matches


def skip_integers(graph: Graph) -> Graph:
    matches: dict[Node, Replacement] = {}
    for node in graph.nodes:
        if node.op == "Cast" and (levels := _levels(graph, node)):
            matches[node] = lambda new, levels=levels: new.renamed(levels)  # type: ignore[misc]
    return replace_matches(graph, matches)


def _levels(graph: Graph, back: Node) -> Value | None:
    there = graph.producer(back.inputs["x"])
    if not (there and there.op == "Cast" and there.output.dtype.kind in "iu"):
        return None
    levels, limits = there.inputs["x"], np.iinfo(there.output.dtype)
    clip = graph.producer(levels)
    if not (clip and clip.op == "ClipByValue" and levels.dtype == back.output.dtype):
        return None
    low, high = clip.attrs["min"], clip.attrs["max"]
    fits = limits.min <= low <= high <= limits.max < 2**16 and low % 1 == high % 1 == 0
    return levels if fits and _is_whole(graph, clip.inputs["x"]) else None


def _is_whole(graph: Graph, value: Value, depth: int = 3) -> bool:
    if value.dtype.kind in "iu":
        return True
    if value._storage is not None:
        return value.spec.size <= constants.SMALL and not (value._storage.read() % 1).any()
    node = graph.producer(value)
    if node and node.op in ("Add", "Cast", "Reshape") and depth:
        return all(_is_whole(graph, operand, depth - 1) for operand in node.operands())
    return node is not None and node.op == "Round"
