"""How far a model's functions expand, found before any is inlined."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from kernelry.engine.errors import ModelError
from kernelry.formats.limits import MAX_INLINED_NODES, refuse_nesting

NESTED = "its functions and subgraphs nest"


class _Size(NamedTuple):
    nodes: int
    # Places for a graph that the enclosing function is given.
    slots: int


def refuse_runaway(nodes: Iterable[Any], called_by: Callable[[Any], Any]) -> None:
    """`called_by(node)` is the function that is inlined for the node, or None."""
    sizes: dict[int, _Size | None] = {}

    def size(nodes: Iterable[Any], depth: int) -> _Size:
        refuse_nesting(NESTED, depth)
        parts = []
        for node in nodes:
            if (function := called_by(node)) is None:
                parts += [_Size(1, 0), *graph_sizes(node.attribute, depth)]
                continue
            count, slots = function_size(function, depth)
            # Each of the function's slots may take the largest graph that it is given.
            given = [_Size(0, 0), *graph_sizes((*node.attribute, *function.attribute_proto), depth)]
            most = _Size(*map(max, zip(*given, strict=True)))
            parts.append(_Size(1 + count + slots * most.nodes, slots * most.slots))
        return _Size(sum(part.nodes for part in parts), sum(part.slots for part in parts))

    def graph_sizes(attrs: Iterable[Any], depth: int) -> Iterator[_Size]:
        for attr in attrs:
            if attr.HasField("g"):
                yield size(attr.g.node, depth + 1)
            # Whatever type it declares, since it is looked up by name alone.
            if attr.ref_attr_name:
                yield _Size(0, 1)

    def function_size(function: Any, depth: int) -> _Size:
        if id(function) not in sizes:
            sizes[id(function)] = None
            sizes[id(function)] = size(function.node, depth + 1)
        if (known := sizes[id(function)]) is None:
            raise ModelError(f"the function {function.name!r} is part of a cycle of calls.")
        return known

    if size(nodes, 0).nodes > MAX_INLINED_NODES:
        raise ModelError(
            f"with its functions inlined it has more than {MAX_INLINED_NODES} nodes, "
            "which is the most that are read."
        )
