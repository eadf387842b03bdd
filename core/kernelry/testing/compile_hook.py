"""A call as a backend's `compile` hook sees it."""

from collections.abc import Callable, Iterator
from functools import partial

from typing_extensions import override

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Spec, each_input, map_inputs
from kernelry.engine.data.storage import Storage
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.routing import Request
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.support import can_compile
from kernelry.testing.cases import Case


def hook_takes(device: Device, case: Case) -> bool:
    def operand(place: int) -> Array:
        return as_tensor(case.name, [*each_input(case.inputs())][place]).numpy()

    specs = each_input(case.request.inputs)
    storages = (_MadeOnDemand(spec, partial(operand, i)) for i, spec in enumerate(specs))
    return can_compile(as_node(case.request, storages), device)


def as_node(request: Request, storages: Iterator[Storage]) -> Node:
    """As in a model: the first operand is computed, and the rest are weights."""
    next(storages, None)
    weights = iter([None, *storages])
    values = map_inputs(lambda spec: Value(spec, next(weights)), request.inputs)
    return Node(request.op.name, values, request.attrs, tuple(map(Value, request.outputs)))


def as_graph(node: Node) -> Graph:
    return Graph([*node.operands()][:1], [node], node.outputs)


class _MadeOnDemand(Storage):
    """A hook is asked about thousands of calls, and seldom looks at their data."""

    def __init__(self, spec: Spec, make: Callable[[], Array]) -> None:
        super().__init__(spec, None)
        self._make = make

    @override
    def fetch(self) -> Array:
        return self._make()
