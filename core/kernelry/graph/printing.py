"""A graph as text, and as a Graphviz drawing."""

from textwrap import indent
from typing import TYPE_CHECKING, Any

from kernelry.engine.registry.ops import op_named

if TYPE_CHECKING:
    from kernelry.graph.ir import Graph, Node, Value


def _names(graph: "Graph") -> "dict[Value, str]":
    names = {value: f"in{i}" for i, value in enumerate(graph.inputs)}
    made = [value for node in graph.nodes for value in node.outputs]
    return names | {value: f"%{i}" for i, value in enumerate(made)}


def _constant(value: "Value") -> str:
    if value._table:
        return f"table {value.spec}"
    array = value.constant if value.shape == () else None
    return f"const {value.spec}" if array is None else str(array)


def _settings(node: "Node") -> list[str]:
    defaults = op_named(node._name).attrs
    shown = (name for name in node.attrs if name not in _bodies(node))
    return [f"{name}={node.attrs[name]}" for name in shown if node.attrs[name] != defaults[name]]


def _bodies(node: "Node") -> "dict[str, Graph]":
    from kernelry.graph.nested.nodes import bodies_of

    return bodies_of(node)


def to_text(graph: "Graph", title: str = "graph") -> str:
    """One line a node, with its bodies below it. Attributes at their defaults are left out."""
    names = _names(graph)

    def show(given: Any) -> str:
        if isinstance(given, tuple):
            return f"[{', '.join(map(show, given))}]"
        return names.get(given) or _constant(given)

    def declare(values: "tuple[Value, ...]") -> str:
        return ", ".join(f"{names[value]}: {value.spec}" for value in values)

    lines = [f"{title}({declare(graph.inputs)}):"]
    for node in graph.nodes:
        arguments = [f"{name}={show(given)}" for name, given in node.inputs.items()]
        call = ", ".join(arguments + _settings(node))
        lines.append(f"  {declare(node.outputs)} = {node.op}({call})")
        lines += [indent(to_text(body, name), "    ") for name, body in _bodies(node).items()]
    return "\n".join([*lines, f"  return {', '.join(map(show, graph.outputs))}"])


def _label(*lines: object) -> str:
    escaped = (str(line).replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return 'label="' + "\\n".join(escaped) + '"'


def to_dot(graph: "Graph") -> str:
    """A box for each node, listing its constants, and an arrow for each other value used."""
    return "digraph kernelry {\n" + "".join(f"  {line}\n" for line in _drawn(graph, "")) + "}\n"


def _drawn(graph: "Graph", prefix: str) -> list[str]:
    """A body is a frame, tied to its node by a dashed line."""
    sources = {value: f"{prefix}in{i}" for i, value in enumerate(graph.inputs)}
    lines = [f"{x} [shape=ellipse, {_label(x.removeprefix(prefix))}];" for x in sources.values()]

    def draw(name: str, shape: str, text: list[str], inputs: "list[tuple[str, Value]]") -> None:
        text += [f"{role}: {_constant(value)}" for role, value in inputs if value not in sources]
        lines.append(f"{name} [shape={shape}, {_label(*text)}];")
        flowing = (value for _, value in inputs if value in sources)
        lines.extend(f"{sources[value]} -> {name} [{_label(value.spec)}];" for value in flowing)

    for i, node in enumerate(graph.nodes):
        inputs = [
            (role, value)
            for role, given in node.inputs.items()
            for value in (given if isinstance(given, tuple) else [given])
        ]
        draw(box := f"{prefix}n{i}", "box", [node.op, *_settings(node)], inputs)
        sources |= dict.fromkeys(node.outputs, box)
        for name, body in _bodies(node).items():
            inner = [f"{_label(name)};", *_drawn(body, f"{box}_{name}_")]
            lines += [f"subgraph cluster_{box}_{name} {{", *(f"  {line}" for line in inner), "}"]
            lines.append(f"{box}_{name}_out0 -> {box} [style=dashed];")
    for i, value in enumerate(graph.outputs):
        draw(f"{prefix}out{i}", "ellipse", [f"out{i}"], [("value", value)])
    return lines
