"""How far a model's functions expand, found before any is inlined."""

from collections.abc import Callable, Iterable
from typing import Any

from kernelry.engine.errors import ModelError
from kernelry.formats.limits import MAX_INLINED_NODES, refuse_nesting

NESTED = "its functions and subgraphs nest"


def refuse_runaway(nodes: Iterable[Any], called_by: Callable[[Any], Any]) -> None:
    """`called_by(node)` is the function that is inlined for the node, or None."""
    sizes: dict[int, int | None] = {}

    def size(nodes: Iterable[Any], depth: int) -> int:
        refuse_nesting(NESTED, depth)
        total = 0
        for node in nodes:
            if (function := called_by(node)) is None:
                total += 1 + sum(graph_sizes(node.attribute, depth))
                continue
            count = 1 + function_size(function, depth)
            # Each node of the function may use a graph that it is given.
            for inner in graph_sizes((*node.attribute, *function.attribute_proto), depth):
                count *= 1 + inner
            total += count
        return total

    def graph_sizes(attrs: Iterable[Any], depth: int) -> list[int]:
        return [size(attr.g.node, depth + 1) for attr in attrs if attr.HasField("g")]

    def function_size(function: Any, depth: int) -> int:
        if id(function) not in sizes:
            sizes[id(function)] = None
            sizes[id(function)] = size(function.node, depth + 1)
        if (known := sizes[id(function)]) is None:
            raise ModelError(f"the function {function.name!r} is part of a cycle of calls.")
        return known

    if size(nodes, 0) > MAX_INLINED_NODES:
        raise ModelError(
            f"with its functions inlined it has more than {MAX_INLINED_NODES} nodes, "
            "which is the most that are read."
        )
