"""Finding attention in a graph: a product, elementwise ops, a softmax and another product."""

from dataclasses import dataclass, field
from typing import Literal

from typing_extensions import override

from kernelry.graph import Graph, Node, Value
from kernelry_cpu.lowering.regions.groups import Group
from kernelry_cpu.lowering.support import ELEMENTWISE, MATMULS
from kernelry_cpu.program.views import Shape
from kernelry_cpu.simd.elements import FLOAT32

# Past these sizes, plain products are better: they block their depth.
_MOST_DEPTH = 512
_MOST_KEYS = 8192
# Fewer, as when a decoder adds a token, do not repay packing the keys and values.
_FEWEST_QUERIES = 4
# Where heads share their keys, which a plain product packs only once.
_FEWEST_SHARING_QUERIES = 32
_MOST_SCORE_NODES = 12
_SMOOTH = {"Add", "Sub", "Multiply", "RealDiv", "Maximum", "Minimum", "Tanh", "Select", "Reshape"}


@dataclass(eq=False)
class Attention(Group):
    # The product of the queries and the keys.
    first: Node
    # The reshapes and elementwise nodes between the first product and the softmax.
    scoring: list[Node] = field(default_factory=list)
    # The queries whose weights are replaced by 0: "none", "nan", or those that a Select marks.
    blanks: Literal["none", "nan"] | Node = "none"
    # q, k and v, each with whether its last two axes must be swapped to put its depth last.
    qkv: list[tuple[Value, bool]] = field(default_factory=list)
    # The order in which the result's axes should lie in memory.
    layout: Shape = ()

    @property
    @override
    def name(self) -> str:
        return self.first.op

    @property
    def is_smooth(self) -> bool:
        """Whether a last digit of a score changes only the last digits of the result."""
        return all(node.op in _SMOOTH for node in self.scoring)


def attentions(graph: Graph) -> list[Attention]:
    if not any(node.op == "Softmax" for node in graph.nodes):
        return []
    found: list[Attention] = []
    taken: set[Node] = set()
    for node in graph.nodes:
        if node.op in MATMULS and node.output.dtype == FLOAT32 and not node.inputs["b"].is_constant:
            match = _match(graph, node)
            # The result of one may be the scores, or through a reshape the queries, of another.
            if match and taken.isdisjoint(match.nodes):
                found.append(match)
                taken.update(match.nodes)
    return found


def _match(graph: Graph, first: Node) -> Attention | None:
    if first.attrs.get("activation", "linear") != "linear":
        return None
    match = Attention([first], first)
    while (node := graph.sole_consumer(match.result)) and len(match.scoring) < _MOST_SCORE_NODES:
        same_shape = node.op in ELEMENTWISE and node.output.spec == match.result.spec
        if not (same_shape or _regroups_batch(node)):
            break
        match.scoring.append(node)
        match.nodes.append(node)
    if not node or node.op != "Softmax" or node.attrs["axis"] != len(node.output.shape) - 1:
        return None
    match.nodes.append(node)
    _take_blanking(graph, match)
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


def _take_reshape(graph: Graph, match: Attention) -> None:
    node = graph.sole_consumer(match.result)
    if node and _regroups_batch(node):
        match.nodes.append(node)


def _take_blanking(graph: Graph, match: Attention) -> None:
    """`where(condition, 0, weights)`, where the condition is the same along each row."""
    weights = match.result
    *others, select = graph.consumers(weights) or [None]
    if not select or select.op != "Select" or select.output.shape != weights.shape:
        return
    condition, zero, kept = select.inputs.values()
    if kept is not weights or not zero.is_constant or zero.constant.any():
        return
    test = graph.producer(condition)
    # If one weight of a row is NaN, all are.
    if test and test.op == "NotEqual" and others == [test, test] and graph.sole_consumer(condition):
        match.nodes += [test, select]
        match.blanks = "nan"
    elif not others and condition.shape[-1:] in ((), (1,)):
        match.nodes.append(select)
        match.blanks = select


def _mixes(product: Node, weights: Value) -> bool:
    return (
        product.op == "BatchMatMul"
        and product.inputs["a"] is weights
        and not product.attrs["transpose_a"]
        and product.output.shape[0] == weights.shape[0]
    )


def _has_usual_sizes(first: Node, second: Node) -> bool:
    depth = first.inputs["a"].shape[1 if first.attrs["transpose_a"] else 2]
    (queries, keys), columns = first.output.shape[1:], second.output.shape[2]
    shares_keys = first.inputs["b"].shape[0] < first.output.shape[0]
    decodes = queries < min(keys, _FEWEST_SHARING_QUERIES if shares_keys else _FEWEST_QUERIES)
    fits = max(depth, columns) <= _MOST_DEPTH and keys <= _MOST_KEYS and not decodes
    return fits and 0 not in (depth, keys, *second.output.shape)


def _layout(graph: Graph, result: Value) -> Shape:
    """That of the transposition that joins the heads again, which then moves nothing."""
    node, rank = graph.sole_consumer(result), len(result.shape)
    if node and node.op == "Transpose" and node.attrs["perm"][-1] == rank - 1 and rank <= 5:
        return tuple(node.attrs["perm"])
    return tuple(range(rank))
