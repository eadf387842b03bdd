"""Joining a reduction over any axes with the formula that gives its terms, as in a variance."""

from dataclasses import replace

from kernelry.graph.ir import Graph, Node
from kernelry.graph.regions.policy import RegionPolicy
from kernelry.graph.regions.region import Region


def with_terms_joined(graph: Graph, policy: RegionPolicy, regions: list[Region]) -> list[Region]:
    reductions = [region for region in regions if region.kind == "reduction"]
    if not reductions:
        return regions
    formulas = {r.result: r for r in regions if r.kind == "formula" and not r.has_reshapes}
    # What each region has become, or None if another has taken it in.
    now: dict[Region, Region | None] = {region: region for region in regions}
    region_of: dict[Node | None, Region] = {}
    for reduction in reductions:
        x = next(reduction.main.operands())
        if x in formulas and graph.sole_consumer(x) and x.size:
            joined = _after(formulas[x], reduction)
            if policy.accepts(joined):
                now[reduction], now[formulas.pop(x)] = joined, None
                region_of |= dict.fromkeys(joined.nodes, reduction)
    region_of |= {node: formula for formula in formulas.values() for node in formula.nodes}
    # As centred values feed both a variance and the result.
    for value, formula in formulas.items():
        readers = {region_of.get(reader) for reader in graph.consumers(value)}
        able = {reader: latest for reader in readers if reader and (latest := now[reader])}
        shared = len(able) == len(readers) == 2 and any(r.kind == "reduction" for r in able)
        if shared and (repeated := now[formula]) and policy.may_repeat(repeated, "reduction"):
            both = {reader: _after(repeated, latest) for reader, latest in able.items()}
            if all(map(policy.accepts, both.values())):
                now |= {formula: None, **both}
    return [region for region in now.values() if region]


def _after(formula: Region, reader: Region) -> Region:
    return replace(reader, nodes=tuple(dict.fromkeys(formula.nodes + reader.nodes)))
