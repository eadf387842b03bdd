"""The kernels that hold graphs, and reaching the graphs in a node.

    Scan(carries, xs, captures)     body(carries, one row of each x, captures) -> carries, ys
    While(carries, captures)        condition(carries, captures) -> a bool;  body(...) -> carries
    Cond(predicate, captures)       if_true(captures) -> results;  if_false(captures) -> the same

Such a graph is a body. It uses no value from around it: those are `captures`, its last inputs.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

from kernelry.engine.registry.names import NewName
from kernelry.graph.ir import Graph, Node

Item = TypeVar("Item")
SCAN, WHILE, COND = NewName("Scan"), NewName("While"), NewName("Cond")
# It computes its body `forward` of all its inputs, and carries a gradient rule through a trace.
CUSTOM_GRAD = NewName("CustomGrad")
_NESTING = {id(name) for name in (SCAN, WHILE, COND, CUSTOM_GRAD)}


def is_nested(node: Node) -> bool:
    return id(node.op) in _NESTING


def bodies_of(node: Node) -> dict[str, Graph]:
    attrs = node.attrs.items() if is_nested(node) else ()
    return {name: body for name, body in attrs if isinstance(body, Graph)}


def with_bodies(graph: Graph, convert: Callable[[Graph], Graph]) -> Graph:
    """`graph`, with each of its nodes' bodies converted."""

    def converted(node: Node) -> Node:
        bodies = {name: convert(body) for name, body in bodies_of(node).items()}
        return Node(node.op, node.inputs, {**node.attrs, **bodies}, node.outputs)

    if not any(map(is_nested, graph.nodes)):
        return graph
    return graph.replace([converted(node) if is_nested(node) else node for node in graph.nodes])


def all_graphs(graph: Graph) -> Iterator[Graph]:
    """`graph`, and the bodies in it at any depth."""
    yield graph
    for node in filter(is_nested, graph.nodes):
        for body in bodies_of(node).values():
            yield from all_graphs(body)


def split(items: Sequence[Item], *counts: int) -> list[list[Item]]:
    """Runs of so many items, and then the rest."""
    ends = [0, *accumulate(counts), len(items)]
    return [[*items[start:end]] for start, end in pairwise(ends)]
