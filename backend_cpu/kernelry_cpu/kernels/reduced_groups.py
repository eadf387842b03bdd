"""Joining a reduction over any axes with the formula that gives its terms, as in a variance."""

from collections.abc import Container

from kernelry.graph import Graph, Node
from kernelry_cpu.kernels.folds import REDUCTIONS
from kernelry_cpu.kernels.grouping import Group


def with_terms_joined(
    graph: Graph, groups: list[Group], elementwise: Container[str]
) -> list[Group]:
    """Extends some of the groups given, and leaves out those that they have taken in."""
    reductions = [g for g in groups if not g.rows and g.nodes[0].op in REDUCTIONS]
    if not reductions:
        return groups
    formulas = {
        group.nodes[-1].output: group
        for group in groups
        if all(node.op in elementwise for node in group.nodes)
    }
    joined, absorbed = [], set()
    for group in reductions:
        (node,) = group.nodes
        x = node.inputs["x"]
        if x in formulas and graph.sole_consumer(x) and node.attrs["axes"] and x.spec.size:
            absorbed.add(terms := formulas.pop(x))
            group.nodes[:0] = terms.nodes
            joined.append(group)
    # Centred values feed both a variance and the result. Subtracting twice beats storing them.
    group_of: dict[Node | None, Group]
    group_of = {node: group for group in (*joined, *formulas.values()) for node in group.nodes}
    for value, group in formulas.items():
        readers = {group_of.get(reader) for reader in graph.consumers(value)}
        able = [reader for reader in readers if reader and reader not in absorbed]
        if (
            _is_centring(group)
            and len(able) == len(readers) == 2
            and not readers.isdisjoint(joined)
        ):
            absorbed.add(group)
            for reader in able:
                reader.nodes[:0] = group.nodes
    return [group for group in groups if group not in absorbed]


def _is_centring(group: Group) -> bool:
    node = group.nodes[0]
    is_difference = len(group.nodes) == 1 and node.op == "Sub"
    return is_difference and node.inputs["b"].spec.size < node.output.spec.size
