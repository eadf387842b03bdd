"""Joining the groups on both sides of reductions along the last axis, as in a layer norm."""

import math

from kernelry.graph import Graph, Node
from kernelry_cpu.kernels.operations import LONG
from kernelry_cpu.kernels.reductions.choice import LONGEST_IN_A_LANE
from kernelry_cpu.kernels.reductions.combining import REDUCTIONS
from kernelry_cpu.lowering.regions.groups import Elementwise, Group, Reduced, Rows
from kernelry_cpu.program.views import Shape

# Shorter rows leave lanes idle. Longer ones leave the cache, and are too few for all threads.
_LENGTHS = range(16, 16385)
_MOST_NODES = 40


def with_rows_joined(graph: Graph, groups: list[Group]) -> list[Group]:
    shapes = {node.inputs["x"].shape for node in graph.nodes if _reduces_rows(node)}
    if not shapes:
        return groups
    maker = {group.result: i for i, group in enumerate(groups)}
    absorbed: set[int] = set()
    for at in reversed(range(len(groups))):
        last = groups[at].nodes[-1]
        shape = last.inputs["x"].shape if _reduces_rows(last) else last.output.shape
        if at in absorbed or shape not in shapes or not _fits(groups[at], shape):
            continue
        members, inside, waiting = [], set[Node | None](), {at}
        # Latest first, so that all of a group's readers are decided before it is.
        while waiting and len(inside) < _MOST_NODES:
            waiting.remove(i := max(waiting))
            if i == at or _can_move(graph, groups[i], inside, shape):
                members.append(i)
                inside.update(groups[i].nodes)
                read = (value for node in groups[i].nodes for value in node.operands())
                waiting.update(maker[value] for value in read if value in maker)
        reductions = sum(isinstance(groups[i], Reduced) for i in members)
        joined = Rows([node for i in reversed(members) for node in groups[i].nodes], shape)
        if len(members) > 1 and reductions > _suits_lanes(joined):
            groups[at] = joined
            absorbed.update(members[1:])
    return [group for i, group in enumerate(groups) if i not in absorbed]


def _reduces_rows(node: Node) -> bool:
    if node.op not in REDUCTIONS:
        return False
    shape = node.inputs["x"].shape
    return node.attrs["axes"] == (len(shape) - 1,) and shape[-1] in _LENGTHS


def _fits(group: Group, shape: Shape) -> bool:
    if isinstance(group, Reduced):
        return _reduces_rows(group.nodes[0]) and group.nodes[0].inputs["x"].shape == shape
    is_formula = isinstance(group, Elementwise) and not group.has_reshapes
    return is_formula and group.result.shape in (shape, (*shape[:-1], 1))


def _can_move(graph: Graph, group: Group, inside: set[Node | None], shape: Shape) -> bool:
    result = group.result
    if not inside.issuperset(graph.consumers(result)) or not _fits(group, shape):
        return False
    if result.shape != shape:
        return result.shape == (*shape[:-1], 1)
    # Each pass over the row computes its terms afresh, so a long formula may feed only one.
    reader = graph.sole_consumer(result)
    once = reader is not None and reader.op in REDUCTIONS
    return once or not any(node.op in LONG for node in group.nodes)


def _suits_lanes(group: Rows) -> bool:
    """Short rows that are all made by broadcasting, as for distances, are better reduced alone."""
    made = {node.output for node in group.nodes}
    read = (value for node in group.nodes for value in node.operands() if value not in made)
    is_outer = all(value.spec.size < math.prod(group.shape) for value in (*read, group.result))
    return is_outer and group.shape[-1] <= LONGEST_IN_A_LANE
