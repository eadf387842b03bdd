"""Joining a reduction over any axes with the formula that gives its terms, as in a variance."""

from kernelry.graph import Graph, Node
from kernelry_cpu.lowering.regions.groups import Elementwise, Group, Reduced


def with_terms_joined(graph: Graph, groups: list[Group]) -> list[Group]:
    """Extends some of the groups given, and leaves out those that they have taken in."""
    reductions = [group for group in groups if isinstance(group, Reduced)]
    if not reductions:
        return groups
    formulas = {g.result: g for g in groups if isinstance(g, Elementwise) and not g.has_reshapes}
    joined, absorbed = list[Group](), set[Group]()
    for reduction in reductions:
        (node,) = reduction.nodes
        x = node.inputs["x"]
        if x in formulas and graph.sole_consumer(x) and x.spec.size:
            absorbed.add(terms := formulas.pop(x))
            reduction.nodes[:0] = terms.nodes
            joined.append(reduction)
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
