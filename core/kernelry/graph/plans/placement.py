"""Where each node of a plan runs."""

from enum import Enum
from typing import Any

from kernelry.engine.errors import KernelNotFoundError
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.routing import Route, forward_chain, main_route
from kernelry.engine.execution.scope import current_scope
from kernelry.engine.flags import flags
from kernelry.engine.registry.backends import device_of
from kernelry.engine.registry.kernels import Registration, kernels_for
from kernelry.graph.ir import Graph, LinkedNode, Node
from kernelry.graph.support import can_compile, has_hook, link_of, request_of


class Place(Enum):
    COMPILED = "in a graph that the backend compiles"
    HOST = "in a plan of the backend that it forwards to"
    DISPATCHED = "by itself, like an eager call"


class Placement:
    """Remembers its answers for the making of one plan."""

    def __init__(self, device: Device, compiling: bool) -> None:
        self.device = device
        self.compiling = compiling and has_hook(device)
        self._compiles: dict[Node, bool] = {}
        self._links: dict[Node, Any] = {}
        self._routes: dict[Node, Route | None] = {}

    def compiles(self, node: Node) -> bool:
        if node not in self._compiles:
            self._compiles[node] = self.compiling and can_compile(node, self.device)
        return self._compiles[node]

    def linked(self, node: Node) -> Node:
        """The node as `compile` sees it."""
        link = self._links.get(node)
        return node if link is None else LinkedNode.of(node, link)

    def route(self, node: Node) -> Route | None:
        """That of an eager call. If there is none, dispatching the node will say why."""
        if node not in self._routes:
            try:
                route = main_route(request_of(node), self.device, current_scope().decomposing)
            except KernelNotFoundError:
                route = None
            self._routes[node] = route
        return self._routes[node]

    def takes(self, node: Node) -> bool:
        """Whether the node, as it is, runs on the device."""
        if self.compiles(node):
            return True
        route = self.route(node) if kernels_for(node.op, self.device.name) else None
        return route is not None and route.hop == "native"

    def places(self, graph: Graph) -> list[Place]:
        places = {n: Place.COMPILED if self.compiles(n) else Place.DISPATCHED for n in graph.nodes}
        if self.compiling:
            self._links = {n: link_of(n, self.device) for n in places if not self.compiles(n)}
            places |= {n: Place.COMPILED for n, link in self._links.items() if link is not None}
        # Under the other settings each forwarded call must be seen, to be objected to.
        if flags.fallback == "allow" and self._host_compiles():
            forwarded = [n for n in graph.nodes if not self.compiles(n) and self._is_forwarded(n)]
            places |= {node: Place.HOST for node in forwarded if node.op != "Reshape"}
            # A reshape between two kernels of the device waits there, and is mostly undone.
            reshapes = [node for node in forwarded if node.op == "Reshape"]
            for node in (*reshapes, *reversed(reshapes)):
                neighbours = [graph.producer(node.inputs["x"]), *graph.consumers(node.output)]
                if any(each and places[each] is Place.HOST for each in neighbours):
                    places[node] = Place.HOST
        return list(places.values())

    def _host_compiles(self) -> bool:
        name = self.device.backend.forward_to
        if name is None or not has_hook(host := device_of(name)) or flags.check_numerics:
            return False
        return host.backend.free_lengths or not self.device.backend.free_lengths

    def _is_forwarded(self, node: Node) -> bool:
        route = self.route(node)
        if route is None or route.hop != "forwarded":
            return False
        # The host's plan would go around a user's kernel on a backend behind the host.
        is_users = isinstance(route.action, Registration) and route.action.overrides
        return not is_users or route.device is forward_chain(self.device)[0]
