"""Finding attention that is spelt out: a product, elementwise ops, a softmax, another product."""

from typing import Literal

from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.regions.policy import RegionPolicy, role_of
from kernelry.graph.regions.region import AttentionParts, Region

_MATMULS = ("BatchMatMul", "_FusedMatMul")


def attentions(graph: Graph, policy: RegionPolicy) -> list[Region]:
    if not any(node.op == "Softmax" for node in graph.nodes):
        return []
    found: list[Region] = []
    taken: set[Node] = set()
    for node in graph.nodes:
        region = _match(graph, policy, node) if node.op in _MATMULS else None
        # The result of one may be the scores, or through a reshape the queries, of another.
        if region and taken.isdisjoint(region.nodes):
            is_open = all(role_of(member, policy) != "opaque" for member in region.nodes)
            if is_open and policy.accepts(region):
                found.append(region)
                taken.update(region.nodes)
    return found


def _match(graph: Graph, policy: RegionPolicy, first: Node) -> Region | None:
    if first.attrs.get("activation", "linear") != "linear":
        return None
    nodes = [first]
    while node := graph.sole_consumer(scores := nodes[-1].output):
        keeps_spec = role_of(node, policy) == "elementwise" and node.output.spec == scores.spec
        if not (keeps_spec or _regroups_batch(node)):
            break
        nodes.append(node)
    if not node or node.op != "Softmax" or node.attrs["axis"] != node.output.ndim - 1:
        return None
    scoring = tuple(nodes[1:])
    blanks, blanking = _blanking(graph, node.output)
    nodes += [node, *blanking]
    nodes += _regrouping(graph, nodes[-1].output)
    second = graph.sole_consumer(nodes[-1].output)
    if not second or not _mixes(second, nodes[-1].output):
        return None
    qkv = []
    for product, name, swap in ((first, "a", False), (first, "b", True), (second, "b", False)):
        value = product.inputs[name]
        before = graph.producer(value)
        # Heads that cannot share one axis with the batch would have to be copied.
        if before and _regroups_batch(before) and graph.sole_consumer(value):
            nodes.insert(0, before)
            value = before.inputs["x"]
        qkv.append((value, product.attrs[f"transpose_{name}"] != swap))
    nodes += [second, *_regrouping(graph, second.output)]
    parts = AttentionParts(first, second, scoring, blanks, tuple(qkv))
    return Region("attention", tuple(nodes), first, parts)


def _regroups_batch(node: Node) -> bool:
    return node.op == "Reshape" and node.inputs["x"].shape[-2:] == node.output.shape[-2:]


def _regrouping(graph: Graph, value: Value) -> list[Node]:
    node = graph.sole_consumer(value)
    return [node] if node and _regroups_batch(node) else []


def _blanking(graph: Graph, weights: Value) -> tuple[Literal["none", "nan"] | Node, list[Node]]:
    """`where(condition, 0, weights)`, where the condition is the same along each row."""
    *others, select = graph.consumers(weights) or [None]
    if not select or select.op != "Select" or select.output.shape != weights.shape:
        return "none", []
    condition, zero, kept = select.inputs.values()
    if kept is not weights or not zero.is_constant or zero.constant.any():
        return "none", []
    test = graph.producer(condition)
    # If one weight of a row is NaN, all are.
    if test and test.op == "NotEqual" and others == [test, test] and graph.sole_consumer(condition):
        return "nan", [test, select]
    if not others and condition.shape[-1:] in ((), (1,)):
        return select, [select]
    return "none", []


def _mixes(product: Node, weights: Value) -> bool:
    return (
        product.op == "BatchMatMul"
        and product.inputs["a"] is weights
        and not product.attrs["transpose_a"]
        and product.output.shape[0] == weights.shape[0]
    )
