"""A graph made ready to run on the current backend."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from kernelry.engine.backends import current_device
from kernelry.engine.conversion import as_tensor
from kernelry.engine.device import Device
from kernelry.engine.dispatch import among_pieces, as_tuple
from kernelry.engine.errors import KernelryError
from kernelry.engine.flags import flags
from kernelry.engine.op_registry import Decomposition
from kernelry.engine.profile import Record, Stopwatch, report
from kernelry.engine.results import adopt_results
from kernelry.engine.routing import (
    Request,
    Route,
    has_override,
    is_overridden,
    main_route,
    small_route,
)
from kernelry.engine.scope import current_scope
from kernelry.engine.spec import map_inputs
from kernelry.engine.tensor import Tensor
from kernelry.engine.views import stage_views
from kernelry.graph.ir import Compiled, Graph, Node, Schedule
from kernelry.graph.passes.fold_constants import fold_constants
from kernelry.graph.passes.remove_dead import remove_dead
from kernelry.graph.tracing import Trace
from kernelry.ops.epilogue import FUSED_KERNELS


class Plan:
    """Each longest run of nodes that the backend can compile is one step; others are dispatched."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._schedule = Schedule(graph, list(_steps(graph, current_device())))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._schedule.run(inputs)


def _steps(graph: Graph, device: Device) -> Iterator[Node | Compiled]:
    for compilable, group in groupby(graph.nodes, lambda node: can_compile(node, device)):
        if compilable:
            part = _subgraph(graph, list(group))
            yield Compiled(part, _CompiledRun(part, device))
        else:
            yield from (_decomposed(node, device) or node for node in group)


def can_compile(node: Node, device: Device) -> bool:
    # check_numerics must see the result of every kernel.
    if flags.check_numerics or not device.call(device.backend.can_compile, node):
        return False
    return not (has_override(node.op, device) and is_overridden(_request(node), device))


def _request(node: Node) -> Request:
    inputs = map_inputs(lambda value: value.spec, node.inputs)
    return Request(node.op, inputs, node.attrs, tuple(value.spec for value in node.outputs))


def _decomposed(node: Node, device: Device) -> Compiled | None:
    """A plan of the pieces of a node that has weights, if the backend decomposes it.

    What the pieces derive from the weights is then folded, and so uploaded and converted once.
    """
    if not any(value.is_constant for value in node.operands()):
        return None
    request, busy, trace = _request(node), current_scope().decomposing, Trace()
    try:
        route = main_route(request, device, busy)
        if route.hop != "decomposed" or not isinstance(route.action, Decomposition):
            return None
        if flags.small_route and small_route(request, device, busy):
            return None
        with trace.recording():
            results = route.action.fn(map_inputs(trace.tensor_of, node.inputs), node.attrs)
    except KernelryError:
        return None  # it reads data, or else dispatching it will say what is wrong
    outputs = [trace.value_of(as_tensor(node.op, y)) for y in as_tuple(results)]
    if tuple(value.spec for value in outputs) != request.outputs:
        return None
    inputs = [value for value in dict.fromkeys(node.operands()) if not value.is_constant]
    with among_pieces(request, route):
        pieces = Plan(remove_dead(fold_constants(Graph(inputs, trace.nodes, outputs))))
    return Compiled(
        Graph(inputs, [node], node.outputs), partial(_run_pieces, request, route, pieces)
    )


def _run_pieces(request: Request, route: Route, pieces: Plan, inputs: list[Tensor]) -> list[Tensor]:
    report(Record(request.op.name, route.device.name, route.hop, route.reason))
    with among_pieces(request, route):
        return pieces(inputs)


def _subgraph(graph: Graph, nodes: list[Node]) -> Graph:
    inside = set(nodes)
    used = dict.fromkeys(value for node in nodes for value in node.operands())
    inputs = [v for v in used if not v.is_constant and graph.producer(v) not in inside]
    made = (value for node in nodes for value in node.outputs)
    return Graph(inputs, nodes, [v for v in made if not inside.issuperset(graph.consumers(v))])


class _CompiledRun:
    """Calls what `Backend.compile` returned, on tensors."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self._device = device
        self._specs = tuple(value.spec for value in graph.outputs)
        products = {*FUSED_KERNELS, *FUSED_KERNELS.values()}
        self._name = next((n.op for n in graph.nodes if n.op in products), graph.nodes[0].op)
        for node in graph.nodes:
            for value in node.operands():
                if value._storage is not None:
                    value._storage.stage(device)
        self._function: Any = device.call(device.backend.compile, graph)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        device = self._device
        stopwatch = None
        if current_scope().recorders:
            stage_views(inputs, device)
            stopwatch = Stopwatch(device)
        # A compiled function may offer `timed`, which also returns (kernel, seconds) a step.
        timed = getattr(self._function, "timed", None) if stopwatch else None
        handles = [tensor._storage.handle_on(device) for tensor in inputs]

        def run() -> tuple[list[Any], Any]:
            results, steps = timed(*handles) if timed else (self._function(*handles), None)
            return adopt_results("A compiled graph", device, results, self._specs), steps

        storages, steps = device.call(run)
        if stopwatch:
            seconds, moved, start = stopwatch.stop()
            for name, taken in steps or [(self._name, seconds)]:
                report(Record(name, device.name, "native", "compiled", taken, moved, start))
                moved, start = 0, start + taken
        return [Tensor(storage, device.name) for storage in storages]
