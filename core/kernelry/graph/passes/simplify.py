"""Drop nodes that change nothing or repeat others, and name spelt-out activations."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from kernelry.engine.data.spec import map_inputs
from kernelry.graph import constants
from kernelry.graph.analysis.operands import either_order, uniform_value
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.passes.fold_constants import fold_constants
from kernelry.graph.passes.recognize_activations import recognize_activations
from kernelry.graph.rewriting import live_nodes
from kernelry.ops.elementwise import ELEMENTWISE
from kernelry.ops.reduction import REDUCTIONS

# The second operand that leaves the first as it is. Adding zero only changes the sign of a zero.
_NEUTRAL = {"Add": 0, "Sub": 0, "Multiply": 1, "RealDiv": 1, "Pow": 1}
_COMMUTATIVE = ("Add", "Multiply")
# For ops of one operand whose result has its shape and dtype: whether it is that operand.
_CHANGES_NOTHING: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(("Reshape", "BroadcastTo", "Cast", "PadV2"), lambda node: True),
    **dict.fromkeys(REDUCTIONS, lambda node: 0 not in node.inputs["x"].shape),
    "Concat": lambda node: len(node.inputs["tensors"]) == 1,
    "Transpose": lambda node: list(node.attrs["perm"]) == sorted(node.attrs["perm"]),
    "Slice": lambda node: all(step == 1 for step in node.attrs["strides"]),
    "ClipByValue": lambda node: (node.attrs["min"], node.attrs["max"]) == (-np.inf, np.inf),
}


def simplify(graph: Graph) -> Graph:
    # The result of each step is an existing value or one changed node, so no tracing is needed.
    graph = fold_constants(graph)
    renamed: dict[Value, Value] = {}
    producers: dict[Value, Node] = {}
    known: dict[Hashable, Node] = {}
    for old in graph.nodes:
        node = old
        if not renamed.keys().isdisjoint(old.operands()):
            inputs = map_inputs(lambda value: renamed.get(value, value), old.inputs)
            node = Node(old.op, inputs, old.attrs, old.outputs)
        node = _shortened(node, producers)
        if same := _equal_value(node, producers):
            renamed[node.output] = same
        elif (first := known.setdefault(_key(node), node)) is not node:
            renamed.update(zip(node.outputs, first.outputs, strict=True))
        else:
            producers.update(dict.fromkeys(node.outputs, node))
    outputs = [renamed.get(value, value) for value in graph.outputs]
    return recognize_activations(graph.replace(live_nodes([*known.values()], outputs), outputs))


def _key(node: Node) -> Hashable:
    operands = map_inputs(_identity, node.inputs)
    if node.op in _COMMUTATIVE:
        operands = {"either": frozenset(operands.values())}
    return constants.call_key(node.op, operands, node.attrs)


def _identity(value: Value) -> Hashable:
    return value if value._storage is None else constants.identity(value._storage)


def _shortened(node: Node, producers: dict[Value, Node]) -> Node:
    """`node`, in a cheaper form, or reading past producers whose work it can do itself."""
    inputs: dict[str, Any] = dict(node.inputs)
    attrs = node.attrs
    if node.op in ("Reshape", "Transpose", "BroadcastTo"):
        before = producers.get(inputs["x"])
        if before and before.op == node.op:
            inputs["x"] = before.inputs["x"]
            if node.op == "Transpose":
                attrs = {"perm": tuple(before.attrs["perm"][axis] for axis in attrs["perm"])}
    elif (
        node.op == "Pow"
        and inputs["a"].spec == node.output.spec
        and uniform_value(inputs["b"]) == 2
    ):
        return Node("Square", {"x": inputs["a"]}, {}, node.outputs)
    elif node.op in ELEMENTWISE and inputs.keys() == {"a", "b"}:
        for name, other in ("ab", "ba"):
            before = producers.get(inputs[name])
            if before and before.op == "BroadcastTo" and inputs[other].shape == node.output.shape:
                inputs[name] = before.inputs["x"]
    return node if inputs == node.inputs else Node(node.op, inputs, attrs, node.outputs)


def _equal_value(node: Node, producers: dict[Value, Node]) -> Value | None:
    """An earlier value that the result of `node` merely repeats."""
    if node.op in _NEUTRAL:
        for x, other in either_order(node):
            if uniform_value(other) == _NEUTRAL[node.op] and x.spec == node.output.spec:
                return x
            if node.op not in _COMMUTATIVE:
                break
    elif node.op in _CHANGES_NOTHING:
        x = next(node.operands())
        same_rank = len(x.shape) == len(node.output.shape)
        if same_rank and _CHANGES_NOTHING[node.op](node) and x.spec == node.output.spec:
            return x
    elif node.op in ("Neg", "Relu", "Relu6", "Abs", "Floor"):
        before = producers.get(node.inputs["x"])
        if before and before.op == node.op:
            return next((before if node.op == "Neg" else node).operands())
    return None
