"""Drop nodes that change nothing or repeat others."""

from collections.abc import Callable, Hashable
from itertools import permutations
from typing import Any

import numpy as np

from kernelry.engine.data.dims import Dim
from kernelry.engine.data.spec import Inputs, map_inputs
from kernelry.engine.registry.ops import op_named
from kernelry.graph import constants
from kernelry.graph.analysis.operands import either_order, uniform_value
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import live_nodes

# The second operand that leaves the first as it is. Adding zero only changes the sign of a zero.
_NEUTRAL = {"Add": 0, "Sub": 0, "Multiply": 1, "RealDiv": 1, "Pow": 1}
# For ops of one operand whose result has its shape and dtype: whether it is that operand.
_CHANGES_NOTHING: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(("Reshape", "BroadcastTo", "Cast", "PadV2"), lambda node: True),
    "Concat": lambda node: len(node.inputs["tensors"]) == 1,
    "Transpose": lambda node: list(node.attrs["perm"]) == sorted(node.attrs["perm"]),
    "Slice": lambda node: all(step == 1 for step in node.attrs["strides"]),
    "ClipByValue": lambda node: (node.attrs["min"], node.attrs["max"]) == (-np.inf, np.inf),
}


def simplify(graph: Graph) -> Graph:
    # The result of each step is an existing value or one changed node, so no tracing is needed.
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
    return graph.replace(live_nodes([*known.values()], outputs), outputs)


def _key(node: Node) -> Hashable:
    operands = map_inputs(_identity, node.inputs)
    if node.traits.commutative:
        # A user's shape rule may favour one side.
        results = "" if node.traits.built_in else repr(node.outputs)
        operands = {"either": (frozenset(operands.values()), results)}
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
    elif len(inputs) == 2 and node.traits.kind == "elementwise":
        for name, other in permutations(inputs):
            before = producers.get(inputs[name])
            is_full = isinstance(x := inputs[other], Value) and Dim.same(x.shape, node.output.shape)
            if before and before.op == "BroadcastTo" and is_full:
                shorter = {**inputs, name: before.inputs["x"]}
                inputs = shorter if node.traits.built_in or _takes(node, shorter) else inputs
    return node if inputs == node.inputs else Node(node.op, inputs, attrs, node.outputs)


def _takes(node: Node, inputs: Inputs) -> bool:
    """A user's elementwise op may insist on operands of one shape."""
    try:
        specs = op_named(node.op).output_specs(map_inputs(lambda x: x.spec, inputs), node.attrs)
    except Exception:  # a user's shape rule may refuse with any error
        return False
    return specs == (node.output.spec,)


def _equal_value(node: Node, producers: dict[Value, Node]) -> Value | None:
    """An earlier value that the result of `node` merely repeats."""
    if node.op in _NEUTRAL:
        for x, other in either_order(node):
            if uniform_value(other) == _NEUTRAL[node.op] and x.spec == node.output.spec:
                return x
            if not node.traits.commutative:
                break
    elif node.op in _CHANGES_NOTHING:
        x = next(node.operands())
        same_rank = len(x.shape) == len(node.output.shape)
        if same_rank and _CHANGES_NOTHING[node.op](node) and Dim.same(x.spec, node.output.spec):
            return x
    elif "stepwise" in node.traits.properties:
        (x,) = node.operands()
        if Dim.same(x.spec, node.output.spec) and 0 not in x.shape:
            return x
    elif node.op == "Neg" or "idempotent" in node.traits.properties:
        (x,) = node.operands()
        before = producers.get(x)
        is_same_call = before and (before.op, repr(before.attrs)) == (node.op, repr(node.attrs))
        if before and is_same_call and x.spec == node.output.spec:
            return next((before if node.op == "Neg" else node).operands())
    return None
