"""Finding attention in a graph: a product, elementwise ops, a softmax and another product."""

from collections.abc import Container
from dataclasses import dataclass, field

from kernelry.graph import Graph, Node, Value
from kernelry_cpu.kernels.views import Shape

# Past these sizes, plain products are better: they block their depth.
_MOST_DEPTH = 512
_MOST_KEYS = 16384
_MOST_SCORE_NODES = 12
_PRODUCTS = ("BatchMatMul", "_FusedMatMul")


@dataclass(eq=False)
class Match:
    """Nothing outside a match reads any of its values but the last."""

    first: Node
    # Every node. The one that gives the result comes last.
    nodes: list[Node]
    # The reshapes and elementwise nodes between the first product and the softmax.
    scoring: list[Node] = field(default_factory=list)
    drops_nan: bool = False
    # q, k and v, each with whether its last two axes must be swapped to put its depth last.
    qkv: list[tuple[Value, bool]] = field(default_factory=list)
    # The order in which the result's axes should lie in memory.
    layout: Shape = ()

    @property
    def result(self) -> Value:
        return self.nodes[-1].output


def attentions(graph: Graph, elementwise: Container[str]) -> list[Match]:
    if not any(node.op == "Softmax" for node in graph.nodes):
        return []
    found: list[Match] = []
    taken: set[Node] = set()
    for node in graph.nodes:
        if node.op in _PRODUCTS and not node.inputs["b"].is_constant:
            match = _match(graph, node, elementwise)
            # The result of one may be the scores, or through a reshape the queries, of another.
            if match and taken.isdisjoint(match.nodes):
                found.append(match)
                taken.update(match.nodes)
    return found


def _match(graph: Graph, first: Node, elementwise: Container[str]) -> Match | None:
    if first.attrs.get("activation", "linear") != "linear":
        return None
    match = Match(first, [first])
    while (node := graph.sole_consumer(match.result)) and len(match.scoring) < _MOST_SCORE_NODES:
        same_shape = node.op in elementwise and node.output.shape == match.result.shape
        if not (same_shape or _regroups_batch(node)):
            break
        match.scoring.append(node)
        match.nodes.append(node)
    if not node or node.op != "Softmax" or node.attrs["axis"] != len(node.output.shape) - 1:
        return None
    match.nodes.append(node)
    if guard := _nan_guard(graph, match.result):
        match.nodes += guard
        match.drops_nan = True
    _take_reshape(graph, match)
    second = graph.sole_consumer(match.result)
    if not second or not _mixes(second, match.result) or not _has_usual_sizes(first, second):
        return None
    for product, name, swap in ((first, "a", False), (first, "b", True), (second, "b", False)):
        value = product.inputs[name]
        before = graph.producer(value)
        # Heads that cannot share one axis with the batch would have to be copied.
        if before and _regroups_batch(before) and graph.sole_consumer(value):
            match.nodes.insert(0, before)
            value = before.inputs["x"]
        match.qkv.append((value, product.attrs[f"transpose_{name}"] != swap))
    match.nodes.append(second)
    _take_reshape(graph, match)
    match.layout = _layout(graph, match.result)
    return match


def _regroups_batch(node: Node) -> bool:
    return node.op == "Reshape" and node.inputs["x"].shape[-2:] == node.output.shape[-2:]


def _take_reshape(graph: Graph, match: Match) -> None:
    node = graph.sole_consumer(match.result)
    if node and _regroups_batch(node):
        match.nodes.append(node)


def _nan_guard(graph: Graph, weights: Value) -> list[Node]:
    """The nodes of `where(weights != weights, 0, weights)`, if nothing else reads the weights."""
    readers = graph.consumers(weights)
    if len(readers) != 3:
        return []
    test, again, select = readers
    if not (test and select and test is again and (test.op, select.op) == ("NotEqual", "Select")):
        return []
    zero = select.inputs["a"]
    fits = graph.sole_consumer(test.output) is select and select.output.shape == weights.shape
    is_zero = zero.is_constant and not zero.constant.any()
    return [test, select] if fits and is_zero else []


def _mixes(product: Node, weights: Value) -> bool:
    return (
        product.op == "BatchMatMul"
        and product.inputs["a"] is weights
        and not product.attrs["transpose_a"]
        and product.output.shape[0] == weights.shape[0]
    )


def _has_usual_sizes(first: Node, second: Node) -> bool:
    depth = first.inputs["a"].shape[1 if first.attrs["transpose_a"] else 2]
    keys, columns = first.output.shape[2], second.output.shape[2]
    fits = max(depth, columns) <= _MOST_DEPTH and keys <= _MOST_KEYS
    return fits and 0 not in (depth, keys, *second.output.shape)


def _layout(graph: Graph, result: Value) -> Shape:
    """That of the transposition that joins the heads again, which then moves nothing."""
    node, rank = graph.sole_consumer(result), len(result.shape)
    if node and node.op == "Transpose" and node.attrs["perm"][-1] == rank - 1 and rank <= 5:
        return tuple(node.attrs["perm"])
    return tuple(range(rank))
