"""Deciding which nodes share a kernel, so that the values between them stay in registers."""

import math
from collections.abc import Container
from dataclasses import dataclass, field

from kernelry.graph import Graph, Node
from kernelry_cpu.kernels.attention_pattern import Match, attentions
from kernelry_cpu.kernels.views import Shape

_MOST_NODES = 24


def operand_kind(shape: Shape, result: Shape) -> str | None:
    """How an operand that broadcasts to `result` can be read by a tail, if it can."""
    size = math.prod(shape)
    if size == 1:
        return "scalar"
    if size == math.prod(result):
        return "full" if size > result[-1] or len(shape) > 1 else "channel"
    return "channel" if size == shape[-1] else None


@dataclass(eq=False)
class Group:
    """Elementwise nodes, perhaps after one `head`. Only the last one's result is stored."""

    nodes: list[Node] = field(default_factory=list)
    head: Node | None = None
    # Whether every operand has an `operand_kind`. Then only the last axis matters, so the group
    # can take a head, and reshapes that keep that axis.
    flat: bool = True
    must_stay_flat: bool = False
    # If it has reductions along the last axis: the shape that they reduce.
    rows: Shape | None = None
    attention: Match | None = None


def groups_of(graph: Graph, elementwise: Container[str], heads: Container[str]) -> list[Group]:
    """Every node in one group, and the groups in an order in which they can run."""
    group_of: dict[Node | None, Group] = {}
    groups = []
    match_of = {node: match for match in attentions(graph, elementwise) for node in match.nodes}
    for node in reversed(graph.nodes):
        if match := match_of.get(node):
            if node is match.nodes[-1]:
                groups.append(Group(match.nodes, attention=match))
            continue
        readers = {group_of.get(reader) for reader in graph.consumers(node.output)}
        group = readers.pop() if len(readers) == 1 else None
        if group is None or not _joins(node, group, graph, elementwise, heads):
            group = Group()
            groups.append(group)
        group.nodes.insert(0, node)
        if node.op in elementwise:
            group.flat &= _is_flat(node)
        else:
            group.must_stay_flat = True
            group.head = node if node.op in heads else group.head
        # What a head or a lone node reads must be stored, so nothing joins through them.
        if node.op in elementwise or (node.op not in heads and len(group.nodes) > 1):
            group_of[node] = group
    for group in groups:
        group.nodes.sort(key=lambda node: node is not group.head)
    return groups[::-1]


def _is_flat(node: Node) -> bool:
    return all(operand_kind(value.shape, node.output.shape) for value in node.operands())


def _joins(
    node: Node, group: Group, graph: Graph, elementwise: Container[str], heads: Container[str]
) -> bool:
    shape = node.output.shape
    # A value that its reader broadcasts would be computed many times over.
    stretched = any(
        reader is not None and reader.op in elementwise and reader.output.shape != shape
        for reader in graph.consumers(node.output)
    )
    if stretched or len(group.nodes) >= _MOST_NODES:
        return False
    if node.op in elementwise:
        return not group.must_stay_flat or _is_flat(node)
    if node.op in heads:
        return group.flat and group.head is None
    return node.op == "Reshape" and group.flat and node.inputs["x"].shape[-1:] == shape[-1:]
