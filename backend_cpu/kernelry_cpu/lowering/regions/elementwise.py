"""The first grouping: elementwise nodes, and the product or window that feeds them.

It goes from the outputs backwards, and a node joins the group of its readers if they all have
the same one. For `relu(conv(x) + y) * z`, the product opens a group, relu and the sum join it,
and the convolution becomes its anchor, through which nothing more can join.
"""

import math
from dataclasses import dataclass, field

from kernelry.graph import Graph, Node
from kernelry_cpu.kernels.epilogue import OperandKind
from kernelry_cpu.lowering.regions.attention import attentions
from kernelry_cpu.lowering.regions.groups import Anchored, Elementwise, Group, Reduced, Single
from kernelry_cpu.lowering.support import ANCHORS, ELEMENTWISE, REDUCING
from kernelry_cpu.program.views import Shape

_MOST_NODES = 24


def operand_kind(shape: Shape, result: Shape) -> OperandKind | None:
    """How an operand that broadcasts to `result` can be read by an epilogue, if it can."""
    size = math.prod(shape)
    if size == 1:
        return "scalar"
    if size == math.prod(result):
        return "full" if size > result[-1] or len(shape) > 1 else "channel"
    return "channel" if size == shape[-1] else None


@dataclass(eq=False)
class _Growing:
    nodes: list[Node] = field(default_factory=list)
    anchor: Node | None = None
    # Whether every operand has an `operand_kind`. Then only the last axis matters, so the group
    # can take an anchor, and reshapes that keep that axis.
    flat: bool = True
    must_stay_flat: bool = False

    def finished(self) -> Group:
        if self.anchor:
            return Anchored(sorted(self.nodes, key=lambda node: node is not self.anchor))
        if self.nodes[-1].op in ELEMENTWISE:
            return Elementwise(self.nodes, self.must_stay_flat)
        return (Reduced if self.nodes[-1].op in REDUCING else Single)(self.nodes)


def groups_of(graph: Graph) -> list[Group]:
    """Every node in one group, and the groups in an order in which they can run."""
    group_of: dict[Node | None, _Growing] = {}
    groups: list[Group | _Growing] = []
    attention_of = {node: found for found in attentions(graph) for node in found.nodes}
    for node in reversed(graph.nodes):
        if attention := attention_of.get(node):
            if node is attention.nodes[-1]:
                groups.append(attention)
            continue
        readers = {group_of.get(reader) for reader in graph.consumers(node.output)}
        group = readers.pop() if len(readers) == 1 else None
        if group is None or not _joins(node, group, graph):
            groups.append(group := _Growing())
        group.nodes.insert(0, node)
        if node.op in ELEMENTWISE:
            group.flat &= _is_flat(node)
        else:
            group.must_stay_flat = True
            group.anchor = node if node.op in ANCHORS else group.anchor
        # What an anchor or a lone node reads must be stored, so nothing joins through them.
        if node.op in ELEMENTWISE or (node.op not in ANCHORS and len(group.nodes) > 1):
            group_of[node] = group
    return [each if isinstance(each, Group) else each.finished() for each in reversed(groups)]


def _is_flat(node: Node) -> bool:
    return all(operand_kind(value.shape, node.output.shape) for value in node.operands())


def _joins(node: Node, group: _Growing, graph: Graph) -> bool:
    shape = node.output.shape
    # A value that its reader broadcasts would be computed many times over.
    stretched = any(
        reader is not None and reader.op in ELEMENTWISE and reader.output.shape != shape
        for reader in graph.consumers(node.output)
    )
    if stretched or len(group.nodes) >= _MOST_NODES:
        return False
    if node.op in ELEMENTWISE:
        return not group.must_stay_flat or _is_flat(node)
    if node.op in ANCHORS:
        return group.flat and group.anchor is None
    return node.op == "Reshape" and group.flat and node.inputs["x"].shape[-1:] == shape[-1:]
