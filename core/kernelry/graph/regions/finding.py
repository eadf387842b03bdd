"""Cutting a graph into regions."""

from kernelry.graph.ir import Graph
from kernelry.graph.regions.attention import attentions
from kernelry.graph.regions.formulas import with_formulas
from kernelry.graph.regions.policy import RegionPolicy, role_of
from kernelry.graph.regions.reductions import with_terms_joined
from kernelry.graph.regions.region import Region
from kernelry.graph.regions.rows import with_rows_joined


def find_regions(graph: Graph, policy: RegionPolicy | None = None) -> list[Region]:
    """All of the graph's nodes as the regions that `policy` allows, in an order that can run."""
    policy = policy or RegionPolicy()
    roles = {node: role_of(node, policy) for node in graph.nodes}
    regions = with_formulas(graph, policy, roles, attentions(graph, policy))
    return with_terms_joined(graph, policy, with_rows_joined(graph, policy, roles, regions))
