"""Choosing where results go, so that they need not be copied into a concatenation or a pad."""

from collections.abc import Iterator, Mapping

from kernelry.graph import Graph, Node, Value
from kernelry_cpu.lowering.support import op_of
from kernelry_cpu.program.views import Buffer, View

_ANY_STRIDES = ("Concat", "Slice")


def places_of(graph: Graph, asked: Mapping[Value, View] | None = None) -> dict[Value, View]:
    """Where values should be written. One that ends up elsewhere is copied there as usual."""
    places = dict(asked or {})
    for node in reversed(graph.nodes):
        y = node.output
        if node.op == "Reshape" and y in places:
            if (view := places[y].reshaped(node.inputs["x"].shape)) is not None:
                _offer(graph, places, node, node.inputs["x"], view)
        elif is_in_place(graph, node):
            update, axis = node.inputs["update"], node.attrs["axis"]
            places[y] = out = View.whole(Buffer(y.size, y.dtype, node.inputs["cache"]), y.shape)
            _offer(
                graph,
                places,
                node,
                update,
                out.along(axis, node.attrs["start"], update.shape[axis]),
            )
        elif node.op in ("Concat", "PadV2") and y.spec.size:
            new = View.whole(Buffer(y.spec.size, y.dtype), y.shape)
            places[y] = out = places.get(y) or _joined(node, places) or new
            for value, part in _parts_of(node, out):
                _offer(graph, places, node, value, part)
    return places


def is_in_place(graph: Graph, node: Node) -> bool:
    """Whether it updates a cache that the caller has donated."""
    is_donated = op_of(node) == "UpdateCache" and node.attrs["donated"] and node.output.size > 0
    return bool(is_donated and node.inputs["cache"] in graph.inputs)


def _parts_of(node: Node, out: View) -> Iterator[tuple[Value, View]]:
    """The operands of a Concat or a PadV2, and where they lie within its result."""
    if node.op == "Concat":
        axis, start = node.attrs["axis"], 0
        for value in node.inputs["tensors"]:
            yield value, out.along(axis, start, value.shape[axis])
            start += value.shape[axis]
        return
    x = node.inputs["x"]
    yield x, out.sliced(tuple(before for before, _ in node.attrs["paddings"]), x.shape)


def _offer(graph: Graph, places: dict[Value, View], node: Node, value: Value, place: View) -> None:
    # Any other reader may need a dense copy, and two of those would cost more than is saved.
    readers = graph.consumers(value)
    others = {reader for reader in readers if reader is None or reader.op not in _ANY_STRIDES} - {
        node
    }
    if None not in others and len(others) <= 1:
        places.setdefault(value, place)


def _joined(node: Node, places: Mapping[Value, View]) -> View | None:
    """Where a Concat's operands already lie side by side, as in a densely connected block."""
    first = places.get(node.inputs["tensors"][0]) if node.op == "Concat" else None
    if first is None:
        return None
    out = first._replace(shape=node.output.shape)
    return out if all(places.get(value) == part for value, part in _parts_of(node, out)) else None
