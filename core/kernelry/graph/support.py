"""Which nodes a backend compiles, and which it must leave to a user's kernel."""

from kernelry.engine.data.spec import map_inputs
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.routing import (
    Request,
    has_kernel,
    may_reach_override,
    needs_of,
    reaches_override,
)
from kernelry.engine.flags import flags
from kernelry.engine.registry.backend import Backend
from kernelry.engine.registry.kernels import kernels_for
from kernelry.engine.registry.plugins import borrows_compiler
from kernelry.graph.ir import Node


def has_hook(device: Device) -> bool:
    return getattr(device.backend.can_compile, "__func__", None) is not Backend.can_compile


def can_compile(node: Node, device: Device) -> bool:
    # check_numerics must see the result of every kernel.
    if flags.check_numerics or not device.call(device.backend.can_compile, node):
        return False
    return not is_users(node, device)


def is_users(node: Node, device: Device) -> bool:
    """Whether a user's kernel takes this node, or a piece of it."""
    if kernels_for(node.op, device.name):
        if borrows_compiler(device.name, type(device.backend)):
            return has_kernel(request_of(node), device)
    elif node.traits.layer and borrows_compiler(device.name, type(device.backend)):
        return any(kernels_for(name, device.name) for name in needs_of(node.op))
    return may_reach_override(node.op, device) and reaches_override(request_of(node), device)


def request_of(node: Node) -> Request:
    inputs = map_inputs(lambda value: value.spec, node.inputs)
    return Request(node.op, inputs, node.attrs, tuple(value.spec for value in node.outputs))
