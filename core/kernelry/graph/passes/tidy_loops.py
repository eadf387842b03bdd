"""Leave in each loop and branch only what must be there.

a constant capture                  moves in, to be folded and packed like any weight
a carry that never changes          becomes a capture
what follows from captures alone    moves out of a loop
results and inputs that nobody uses go, as do most carries that a gradient has saved
a constant predicate                leaves only its branch
"""

from collections.abc import Iterable, Sequence
from functools import partial

from kernelry.engine.data.spec import map_inputs
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.nested.nodes import COND, CUSTOM_GRAD, SCAN, bodies_of, is_nested
from kernelry.graph.rewriting import Rewriter, live_nodes, rewrite


def tidy_loops(graph: Graph) -> Graph:
    return rewrite(graph, partial(_tidied, graph)) if any(map(is_nested, graph.nodes)) else graph


def _tidied(graph: Graph, node: Node, new: Rewriter) -> list[Value] | None:
    if not is_nested(node):
        return None
    given = [*map(new.renamed, node.operands())]
    if node.op is CUSTOM_GRAD:
        return _inlined(tidy_loops(node.attrs["forward"]), given, new)
    if node.op is COND and given[0].is_constant:
        body = node.attrs["if_true" if given[0].constant else "if_false"]
        return _inlined(tidy_loops(body), given[1:], new)
    inputs = map_inputs(new.renamed, node.inputs)
    carries, xs = inputs.get("carries", ()), inputs.get("xs", ())
    main = node.attrs["if_true" if node.op is COND else "body"]
    results = {i: x for i, x in enumerate(carries) if main.outputs[i] is main.inputs[i]}
    used = {i for i, y in enumerate(node.outputs) if graph.consumers(y) and i not in results}
    kept, own = _needed(node, used, set(results), len(carries), len(carries) + len(xs))
    outer = {i: x for i, x in enumerate([*carries, *xs, *inputs["captures"]]) if i not in own}
    captures: dict[Value, Value] = {}
    parts = {}
    for name, body in bodies_of(node).items():
        outputs = body.outputs if name == "condition" else [body.outputs[i] for i in kept]
        known = {body.inputs[i]: x for i, x in outer.items()}
        hoists = None if node.op is COND else new
        parts[name] = _opened(live_nodes(body.nodes, outputs), outputs, known, captures, hoists)
    bodies = {
        name: Graph([*(node.attrs[name].inputs[i] for i in own), *captures.values()], *part)
        for name, part in parts.items()
    }
    inputs |= {"captures": (*captures,)}
    if node.op is not COND:
        inputs["carries"] = tuple(carries[i] for i in own if i < len(carries))
    if node.op is SCAN:
        inputs["xs"] = tuple(xs[i - len(carries)] for i in own if i >= len(carries))
    if used:
        made = tuple(node.outputs[i] for i in kept)
        new.nodes.append(Node(node.op, inputs, {**node.attrs, **bodies}, made))
    return [results.get(i, y) for i, y in enumerate(node.outputs)]


def _needed(
    node: Node, used: set[int], fixed: set[int], carries: int, changing: int
) -> tuple[list[int], list[int]]:
    """The places of the outputs to keep, and of the carries and xs among the bodies' inputs."""
    kept, read = set(used), set[int]()
    while True:
        for name, body in bodies_of(node).items():
            outputs = body.outputs if name == "condition" else [body.outputs[i] for i in kept]
            values = {*outputs, *(x for n in live_nodes(body.nodes, outputs) for x in n.operands())}
            read |= {i for i, x in enumerate(body.inputs[:changing]) if x in values} - fixed
        if kept >= (more := {i for i in read if i < carries}):
            return sorted(kept), sorted(read | {i for i in kept if i < carries})
        kept |= more


def _opened(
    nodes: Iterable[Node],
    outputs: Sequence[Value],
    known: dict[Value, Value],
    captures: dict[Value, Value],
    new: Rewriter | None,
) -> tuple[list[Node], list[Value]]:
    """A body's nodes and outputs, given what some of its values are outside.

    Those that it uses are added to `captures`. With `new`, nodes may move out to there.
    """

    def inside(value: Value) -> Value:
        if (
            outer := known.get(value, value if value._table else None)
        ) is None or outer.is_constant:
            return outer or value
        return captures.setdefault(outer, Value(outer.spec))

    staying = []
    for node in nodes:
        is_fixed = all(x in known or x.is_constant or x._table for x in node.operands())
        if new and is_fixed and _may_move(node):
            _add(node, known, new)
        else:
            staying.append(Node(node.op, map_inputs(inside, node.inputs), node.attrs, node.outputs))
    return staying, [*map(inside, outputs)]


def _may_move(node: Node) -> bool:
    """A loop may run no step, so nothing leaves it that could fail or never end."""
    is_safe = node.traits.kind is not None or node.traits.layer
    return is_safe and node.inputs.keys().isdisjoint(("indices", "starts"))


def _add(node: Node, known: dict[Value, Value], new: Rewriter) -> None:
    operands = map_inputs(lambda value: known.get(value, value), node.inputs)
    known.update(zip(node.outputs, new.add(node.op, operands, node.attrs), strict=True))


def _inlined(body: Graph, given: Sequence[Value], new: Rewriter) -> list[Value]:
    known = dict(zip(body.inputs, given, strict=True))
    for node in body.nodes:
        _add(node, known, new)
    return [known.get(y, y) for y in body.outputs]
