"""Inlining each node that a backend does not take, where it takes the node's pieces.

    graph       FusedConv2D(bias, relu)             on a backend that has only _FusedMatMul
    inlined     Conv2D, Add, Relu                   Conv2D is not taken either,
                patches, _FusedMatMul, Add, Relu    so it is inlined in turn
    optimized   patches, _FusedMatMul(bias, relu)

The choice is the one that routing makes for an eager call, but a piece also counts as taken if the
backend compiles it. What the pieces derive from weights is folded, and so is uploaded once.
"""

from collections.abc import Hashable
from typing import NamedTuple

from kernelry.engine.execution.routing import MAX_NESTING, Route, small_route, through_override
from kernelry.engine.execution.scope import current_scope
from kernelry.engine.flags import flags
from kernelry.engine.registry.ops import Decomposition, op_named
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.passes.collapse_batch_norm import collapse_batch_norm
from kernelry.graph.passes.fuse import fuse
from kernelry.graph.passes.inline import pieces_of, spliced
from kernelry.graph.passes.simplify import simplify
from kernelry.graph.plans.placement import Placement
from kernelry.graph.support import is_users, request_of


class Origin(NamedTuple):
    """A node that was inlined, for profiles."""

    # Its call, and those of its pieces that were inlined too: a name, a reason and a depth.
    calls: tuple[tuple[str, str, int], ...]
    key: Hashable


class _Inlined(NamedTuple):
    pieces: Graph
    calls: tuple[tuple[str, str, int], ...]
    # Of the pieces that the decomposition needs, how many run on the device and how many do not.
    staying: int
    leaving: int


def legalize(graph: Graph, placement: Placement) -> tuple[Graph, dict[Value, Origin]]:
    """Also gives, for the first output of each new node, where it came from."""
    pieces, origins = {}, dict[Value, Origin]()
    for node in graph.nodes:
        if not placement.takes(node) and (inlined := _worth_inlining(node, placement)):
            pieces[node] = _fused(inlined.pieces, placement)
            origin = Origin(inlined.calls, request_of(node).key)
            origins |= {piece.output: origin for piece in pieces[node].nodes}
    if not pieces:
        return graph, origins
    graph = spliced(graph, pieces)
    # Layers share their masks, and neighbours undo each other's reshapes.
    return _better(graph, simplify(graph), placement), origins


def _worth_inlining(node: Node, placement: Placement) -> _Inlined | None:
    if not op_named(node.op).decompositions:
        return None
    busy = current_scope().decomposing
    may_be_small = flags.small_route and not placement.compiling
    if may_be_small and small_route(request_of(node), placement.device, busy):
        return None
    return _inlined(node, placement, busy, 0)


def _inlined(
    node: Node, placement: Placement, busy: frozenset[Hashable], depth: int
) -> _Inlined | None:
    request, route = request_of(node), placement.route(node)
    if request.key in busy or len(busy) >= MAX_NESTING:
        return None
    if parts := through_override(request, placement.device, busy):
        return _by(node, parts, placement, busy, depth)
    able = []
    for parts in request.op.decompositions:
        if parts.last_resort and route is not None and not _is_chosen(parts, route):
            continue
        if inlined := _by(node, parts, placement, busy, depth):
            is_whole = not inlined.leaving and (inlined.staying or _is_chosen(parts, route))
            if is_whole:
                return inlined
            able.append((parts, inlined))
    if node.traits.layer and (partly := [inlined for _, inlined in able if inlined.staying]):
        return min(partly, key=lambda inlined: inlined.leaving)
    # No backend has a kernel for it.
    return next((inlined for parts, inlined in able if _is_chosen(parts, route)), None)


def _is_chosen(parts: Decomposition, route: Route | None) -> bool:
    return route is not None and route.hop == "decomposed" and route.action is parts


def _by(
    node: Node, parts: Decomposition, placement: Placement, busy: frozenset[Hashable], depth: int
) -> _Inlined | None:
    if (pieces := pieces_of(node, parts)) is None:
        return None
    busy |= {request_of(node).key}
    route = placement.route(node)
    reason = route.reason if route else f"{placement.device.name!r} has no {node.op} kernel"
    calls, inner, staying, leaving = [(node.op, reason, depth)], {}, 0, 0
    for piece in pieces.nodes:
        stays = placement.takes(piece)
        if not stays and parts.direct and piece.op in parts.needs:
            return None
        if not stays and (inlined := _inlined(piece, placement, busy, depth + 1)):
            inner[piece], stays = inlined.pieces, bool(inlined.staying)
            calls += inlined.calls
        elif not stays and placement.route(piece) is None:
            return None
        # With no `needs`, any piece that the backend takes makes it worth while.
        if piece.op in parts.needs or (stays and not parts.needs):
            staying, leaving = staying + stays, leaving + (not stays)
    return _Inlined(spliced(pieces, inner), tuple(calls), staying, leaving)


def _fused(pieces: Graph, placement: Placement) -> Graph:
    if any(node.traits.kind == "product" for node in pieces.nodes):
        pieces = _better(pieces, fuse(pieces), placement)
    if all(map(placement.takes, pieces.nodes)):
        return pieces
    return _better(pieces, collapse_batch_norm(pieces), placement)


def _better(graph: Graph, optimized: Graph, placement: Placement) -> Graph:
    """`optimized`, unless it has brought in a node that the backend or a user's kernel loses."""

    def refused(each: Graph) -> set[str]:
        return {node.op for node in each.nodes if not placement.takes(node)}

    def users(each: Graph) -> set[str]:
        left = (node for node in each.nodes if not placement.compiles(node))
        return {node.op for node in left if is_users(node, placement.device)}

    is_safe = refused(optimized) <= refused(graph) and users(optimized) >= users(graph)
    return optimized if is_safe else graph
