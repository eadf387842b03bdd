"""Joining the groups on both sides of reductions along the last axis, as in a layer norm."""

from collections.abc import Container

from kernelry.graph import Graph, Node
from kernelry_cpu.kernels.folds import REDUCTIONS
from kernelry_cpu.kernels.formulas import LONG
from kernelry_cpu.kernels.grouping import Group
from kernelry_cpu.kernels.views import Shape

# Shorter rows leave lanes idle. Longer ones leave the cache, and are too few for all threads.
_LENGTHS = range(16, 16385)
_MOST_NODES = 40


def with_rows_joined(graph: Graph, groups: list[Group], elementwise: Container[str]) -> list[Group]:
    shapes = {node.inputs["x"].shape for node in graph.nodes if _reduces_rows(node)}
    if not shapes:
        return groups
    maker = {group.nodes[-1].output: i for i, group in enumerate(groups)}
    absorbed: set[int] = set()
    for at in reversed(range(len(groups))):
        last = groups[at].nodes[-1]
        shape = last.inputs["x"].shape if _reduces_rows(last) else last.output.shape
        if at in absorbed or shape not in shapes or not _fits(groups[at], shape, elementwise):
            continue
        members, inside, waiting = [], set[Node | None](), {at}
        # Latest first, so that all of a group's readers are decided before it is.
        while waiting and len(inside) < _MOST_NODES:
            waiting.remove(i := max(waiting))
            if i == at or _can_move(graph, groups[i], inside, shape, elementwise):
                members.append(i)
                inside.update(groups[i].nodes)
                read = (value for node in groups[i].nodes for value in node.operands())
                waiting.update(maker[value] for value in read if value in maker)
        if len(members) > 1 and any(groups[i].nodes[0].op in REDUCTIONS for i in members):
            nodes = [node for i in reversed(members) for node in groups[i].nodes]
            groups[at] = Group(nodes, rows=shape)
            absorbed.update(members[1:])
    return [group for i, group in enumerate(groups) if i not in absorbed]


def _reduces_rows(node: Node) -> bool:
    if node.op not in REDUCTIONS:
        return False
    shape = node.inputs["x"].shape
    return node.attrs["axes"] == (len(shape) - 1,) and shape[-1] in _LENGTHS


def _fits(group: Group, shape: Shape, elementwise: Container[str]) -> bool:
    last = group.nodes[-1]
    if _reduces_rows(last):
        return bool(last.inputs["x"].shape == shape)
    is_formula = all(node.op in elementwise for node in group.nodes)
    return is_formula and last.output.shape in (shape, (*shape[:-1], 1))


def _can_move(
    graph: Graph, group: Group, inside: set[Node | None], shape: Shape, elementwise: Container[str]
) -> bool:
    result = group.nodes[-1].output
    if not inside.issuperset(graph.consumers(result)) or not _fits(group, shape, elementwise):
        return False
    if result.shape != shape:
        return result.shape == (*shape[:-1], 1)
    # Each pass over the row computes its terms afresh, so a long formula may feed only one.
    reader = graph.sole_consumer(result)
    once = reader is not None and reader.op in REDUCTIONS
    return once or not any(node.op in LONG for node in group.nodes)
