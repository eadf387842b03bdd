"""Which nodes a backend compiles, and which it must leave to a user's kernel."""

from typing import Any

from kernelry.engine.data.spec import map_inputs
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.routing import (
    Request,
    may_reach_override,
    native_kernel,
    needs_of,
    reaches_override,
)
from kernelry.engine.flags import flags
from kernelry.engine.registry.backend import Backend
from kernelry.engine.registry.kernels import Call, kernels_for
from kernelry.engine.registry.plugins import borrows_compiler
from kernelry.graph.ir import Node
from kernelry.graph.nested.nodes import bodies_of
from kernelry.graph.substitution import with_hints


def has_hook(device: Device) -> bool:
    return getattr(device.backend.can_compile, "__func__", None) is not Backend.can_compile


def can_compile(node: Node, device: Device) -> bool:
    # check_numerics must see the result of every kernel.
    seen = node if device.backend.free_lengths else with_hints(node)
    if flags.check_numerics or not device.call(device.backend.can_compile, seen):
        return False
    inner = (each for body in bodies_of(node).values() for each in body.nodes)
    return not is_users(node, device) and all(can_compile(each, device) for each in inner)


def link_of(node: Node, device: Device) -> Any:
    """What the backend needs to call the user's kernel for `node` from a compiled graph, if any."""
    if flags.check_numerics or not kernels_for(node.op, device.name):
        return None
    request = _request_for_users(node, device)
    if (kernel := native_kernel(request, device)) is None:
        return None
    call = Call(node.op, request.inputs, node.attrs, request.outputs, device.backend)
    return device.call(device.backend.link_kernel, kernel.function, call)


def is_users(node: Node, device: Device) -> bool:
    """Whether a user's kernel takes this node, or a piece of it."""
    if kernels_for(node.op, device.name):
        if borrows_compiler(device.backend_name, type(device.backend)):
            return native_kernel(request_of(node), device) is not None
    elif node.traits.layer and borrows_compiler(device.backend_name, type(device.backend)):
        return any(kernels_for(name, device.name) for name in needs_of(node.op))
    if not may_reach_override(node.op, device):
        return False
    return reaches_override(_request_for_users(node, device), device)


def _request_for_users(node: Node, device: Device) -> Request:
    """A user's `supports` may answer otherwise at other lengths, so that fixes them."""
    kernels = (k for name in (node.op, *needs_of(node.op)) for k in kernels_for(name, device.name))
    is_picky = device.backend.free_lengths and any(k.overrides and k.supports for k in kernels)
    return request_of(with_hints(node, int) if is_picky else node)


def request_of(node: Node) -> Request:
    """Routes are chosen for the hints of free lengths. A dispatched node is routed again."""
    node = with_hints(node)
    inputs = map_inputs(lambda value: value.spec, node.inputs)
    return Request(node.op, inputs, node.attrs, tuple(value.spec for value in node.outputs))
