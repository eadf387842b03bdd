"""Joining the regions on both sides of nodes that work along the last axis, as norms do."""

from collections.abc import Container, Mapping

from kernelry.engine.data.dims import Dim
from kernelry.engine.data.spec import Shape
from kernelry.graph.ir import Graph, Node
from kernelry.graph.regions.policy import RegionPolicy
from kernelry.graph.regions.region import Region


def with_rows_joined(
    graph: Graph, policy: RegionPolicy, roles: Mapping[Node, str], regions: list[Region]
) -> list[Region]:
    row_wise = {
        region.main: next(region.main.operands()).shape
        for region in regions
        if _may_work_along_rows(region, roles) and policy.in_rows(region.main)
    }
    if not row_wise:
        return regions
    shapes, most = set(row_wise.values()), policy.most_nodes("rows")
    maker = {region.result: i for i, region in enumerate(regions)}
    absorbed: set[int] = set()
    for at in reversed(range(len(regions))):
        shape = row_wise.get(regions[at].main, regions[at].result.shape)
        if at in absorbed or shape not in shapes or not _fits(regions[at], row_wise, shape):
            continue
        members, inside, waiting = [], set[Node | None](), {at}
        # Latest first, so that all of a region's readers are decided before it is.
        while waiting and len(inside) < most:
            waiting.remove(i := max(waiting))
            region = regions[i]
            if i == at or (
                _fits(region, row_wise, shape)
                and _can_move(graph, policy, roles, region, inside, shape)
            ):
                members.append(i)
                inside.update(region.nodes)
                waiting.update(maker[value] for value in region.inputs if value in maker)
        nodes = tuple(node for i in reversed(members) for node in regions[i].nodes)
        main = next((node for node in nodes if node in row_wise), None)
        if main and len(members) > 1 and policy.accepts(joined := Region("rows", nodes, main)):
            regions[at] = joined
            absorbed.update(members[1:])
    return [region for i, region in enumerate(regions) if i not in absorbed]


def _may_work_along_rows(region: Region, roles: Mapping[Node, str]) -> bool:
    node = region.main
    x = next(node.operands(), None)
    if x is None or not x.ndim:
        return False
    if region.kind == "reduction":
        return bool(node.attrs.get("axes") == (x.ndim - 1,))
    return (
        region.kind == "single" and roles[node] == "other" and Dim.same(node.output.shape, x.shape)
    )


def _fits(region: Region, row_wise: Mapping[Node, Shape], shape: Shape) -> bool:
    if region.kind != "formula":
        return Dim.same(row_wise.get(region.main), shape)
    return region.result.shape in {shape, (*shape[:-1], 1)} and not region.has_reshapes


def _can_move(
    graph: Graph,
    policy: RegionPolicy,
    roles: Mapping[Node, str],
    region: Region,
    inside: Container[Node | None],
    shape: Shape,
) -> bool:
    result = region.result
    if not all(reader in inside for reader in graph.consumers(result)):
        return False
    if not Dim.same(result.shape, shape):
        return Dim.same(result.shape, (*shape[:-1], 1))
    # Each pass over the row computes its terms afresh.
    reader = graph.sole_consumer(result)
    is_read_once = reader is not None and roles[reader] == "reduction"
    return is_read_once or policy.may_repeat(region, "rows")
