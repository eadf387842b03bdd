"""Checking that a pass has made a well-formed graph."""

from collections.abc import Iterator, Sequence

from kernelry.engine.data.spec import Spec, map_inputs
from kernelry.engine.errors import ArgumentError, KernelryError
from kernelry.engine.registry.ops import op_named
from kernelry.graph.ir import Graph, Node, Value


def validate(name: str, before: Graph, after: Graph) -> None:
    """Raise unless `after`, which pass `name` made of `before`, can take its place."""
    if fault := next(_faults(before, after), None):
        raise ArgumentError(f"optimize: pass {name!r} returned a broken graph: {fault}")


def _faults(before: Graph, after: Graph) -> Iterator[str]:
    for side in ("inputs", "outputs"):
        was, now = (_specs(getattr(graph, side)) for graph in (before, after))
        if was != now:
            yield f"its {side} were {_listed(was)}, and are {_listed(now)}. Keep them as they were."
    defined = set(after.inputs)
    for index, node in enumerate(after.nodes):
        label = f"node {index} ({node.op})"
        for value in node.operands():
            if not isinstance(value, Value) or not _is_at_hand(value, defined):
                yield f"{label} uses {value!r}, which is not made before it. Keep its producer."
        if fault := _shape_fault(node):
            yield f"{label} {fault}"
        for value in node.outputs:
            if value.is_constant or value in defined:
                yield f"{label} makes {value!r}, which already exists. Give it a new Value."
            defined.add(value)
    for index, value in enumerate(after.outputs):
        if not _is_at_hand(value, defined):
            yield f"no node makes output {index}, {value!r}. Keep its producer."


def _is_at_hand(value: Value, defined: set[Value]) -> bool:
    return value.is_constant or value._table is not None or value in defined


def _shape_fault(node: Node) -> str | None:
    try:
        op = op_named(node.op)
        inputs = op.bind_inputs(map_inputs(lambda value: value.spec, node.inputs), lambda x: x)
        attrs = op.bind_attrs(node.attrs)
        inferred = op.output_specs(inputs, attrs)
    except KernelryError as error:
        return f"is not a valid call. {error}"
    if list(inputs) != list(node.inputs) or attrs.keys() != node.attrs.keys():
        return (
            f"has inputs {list(node.inputs)} and attributes {list(node.attrs)}. "
            f"Give inputs in the order {list(inputs)}, and all of {list(attrs)}."
        )
    if inferred != (declared := _specs(node.outputs)):
        return f"declares {_listed(declared)}, but its shape rule gives {_listed(inferred)}."
    return None


def _specs(values: Sequence[Value]) -> tuple[Spec, ...]:
    return tuple(value.spec for value in values)


def _listed(specs: Sequence[Spec]) -> str:
    return f"({', '.join(map(str, specs))})"
