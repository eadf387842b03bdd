"""A layer that has been found, and the test that its nodes serve nothing else."""

from collections.abc import Container
from typing import NamedTuple

from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Replacement


class Spelling(NamedTuple):
    kernel: str
    # The node whose result `named` gives, by a call of `kernel`.
    last: Node
    # All that the call replaces, in no order.
    nodes: frozenset[Node]
    named: Replacement


def enclosed(graph: Graph, last: Node, inputs: Container[Value]) -> frozenset[Node]:
    """The nodes from `inputs` to `last`; none if a value between is read from outside."""
    nodes, waiting = {last}, [last]
    while waiting:
        for value in waiting.pop().operands():
            if value not in inputs and (node := graph.producer(value)) and node not in nodes:
                nodes.add(node)
                waiting.append(node)
    is_closed = all(nodes.issuperset(graph.consumers(node.output)) for node in nodes - {last})
    return frozenset(nodes if is_closed else ())
