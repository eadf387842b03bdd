"""Formulas of elementwise nodes, and the anchor that feeds one.

This goes from the outputs backwards, and a node joins the region of its readers if they all have
the same one. For `relu(conv(x) + y) * z`, the multiplication opens a region, relu and the sum
join it, and the convolution becomes its anchor, through which nothing more can join.
"""

from collections.abc import Iterable, Mapping

from kernelry.engine.data.dims import Dim
from kernelry.graph.ir import Graph, Node
from kernelry.graph.regions.policy import RegionPolicy
from kernelry.graph.regions.region import Kind, Region

_ALONE: dict[str, Kind] = {
    "elementwise": "formula",
    "anchor": "anchored",
    "reduction": "reduction",
}


def with_formulas(
    graph: Graph, policy: RegionPolicy, roles: Mapping[Node, str], settled: Iterable[Region]
) -> list[Region]:
    """The regions in `settled`, and one for each other node."""
    settled_of = {node: region for region in settled for node in region.nodes}
    regions: list[Region] = []
    # For each node through which another may join, the place of its region.
    open_at: dict[Node | None, int] = {}
    most = policy.most_nodes("formula")
    for node in reversed(graph.nodes):
        if region := settled_of.get(node):
            if node is region.nodes[-1]:
                regions.append(region)
            continue
        role, readers = roles[node], graph.consumers(node.output)
        places = {open_at.get(reader) for reader in readers}
        at = places.pop() if len(places) == 1 else None
        # A value that its reader broadcasts would be computed many times over.
        is_stretched = at is not None and any(
            reader and roles[reader] == "elementwise" and _hints(reader) != _hints(node)
            for reader in readers
        )
        if at is not None and not is_stretched and len(regions[at].nodes) < most:
            grown = _grown(regions[at], node, role)
            if grown and (not grown.has_reshapes or grown.is_flat) and policy.accepts(grown):
                regions[at] = grown
                # What an anchor reads must be stored.
                if role != "anchor":
                    open_at[node] = at
                continue
        if role == "elementwise":
            open_at[node] = len(regions)
        regions.append(Region(_ALONE.get(role, "single"), (node,), node))
    return regions[::-1]


def _hints(node: Node) -> list[int]:
    return [*map(Dim.hint, node.output.shape)]


def _grown(region: Region, node: Node, role: str) -> Region | None:
    nodes, has_anchor = region.nodes, region.kind == "anchored"
    if role == "anchor":
        return None if has_anchor else Region("anchored", (node, *nodes), node)
    if role == "elementwise" or (role == "other" and _keeps_last_axis(node)):
        nodes = (nodes[0], node, *nodes[1:]) if has_anchor else (node, *nodes)
        return Region(region.kind, nodes, region.main)
    return None


def _keeps_last_axis(node: Node) -> bool:
    return node.op == "Reshape" and node.inputs["x"].shape[-1:] == node.output.shape[-1:]
