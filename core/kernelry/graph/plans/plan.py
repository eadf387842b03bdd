"""A graph made ready to run on the current backend.

    nodes       Conv2D  Relu  Sort  Add  Mean       where the backend compiles all but Sort
    plan        [Conv2D Relu]  Sort  [Add Mean]

Each bracket goes to `Backend.compile` as a graph of its own. The node between them is dispatched
like an eager call, and so is any node that a user's kernel takes.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from typing_extensions import override

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.reshapes import stage_reshapes
from kernelry.engine.data.spec import map_inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import KernelryError
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.dispatch import among_pieces, as_tuple
from kernelry.engine.execution.profile import Record, Stopwatch, report
from kernelry.engine.execution.results import adopt_results
from kernelry.engine.execution.routing import (
    Request,
    Route,
    has_kernel,
    main_route,
    may_reach_override,
    reaches_override,
    small_route,
)
from kernelry.engine.execution.scope import current_scope
from kernelry.engine.flags import flags
from kernelry.engine.registry.backend import CompiledGraph
from kernelry.engine.registry.backends import current_device
from kernelry.engine.registry.kernels import kernels_for
from kernelry.engine.registry.ops import Decomposition
from kernelry.engine.registry.plugins import borrows_compiler
from kernelry.graph.ir import Compiled, Graph, Node, Schedule, Value
from kernelry.graph.passes.fold_constants import fold_constants
from kernelry.graph.passes.remove_dead import remove_dead
from kernelry.graph.tracing import Trace
from kernelry.ops.epilogue import FUSED_KERNELS


class Plan:
    """Each longest run of nodes that the backend can compile is one step; others are dispatched."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        steps = list(_steps(graph, current_device()))
        self.run: Callable[[Sequence[Tensor]], list[Tensor]] = Schedule(graph, steps).run
        # One compiled run needs no schedule, which would add a seventh to a small jitted call
        # (benchmarks/eager.py).
        if len(steps) == 1 and isinstance(only := steps[0], Compiled):
            ends = (only.graph.inputs, only.outputs)
            if isinstance(only.function, _CompiledRun) and ends == (graph.inputs, graph.outputs):
                self.run = only.function
        # For each output, whether nothing else can refer to its memory.
        self.unshared = _unshared(graph, steps)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.run(inputs)


def _unshared(graph: Graph, steps: Sequence[Node | Compiled]) -> list[bool]:
    """A step that gives no new arrays may give a view of anything that it reads."""
    new: set[Value] = set()
    for step in steps:
        run = step.function if isinstance(step, Compiled) else None
        if isinstance(run, _CompiledRun) and run.gives_new_arrays:
            new.update(step.outputs)
        else:
            new.difference_update(step.operands())
    counts = Counter(graph.outputs)
    return [value in new and counts[value] == 1 for value in graph.outputs]


def _steps(graph: Graph, device: Device) -> Iterator[Node | Compiled]:
    last_reader: dict[Value, Node | None] = {x: n for n in graph.nodes for x in n.operands()}
    last_reader.update(dict.fromkeys(graph.outputs))
    for compilable, group in groupby(graph.nodes, lambda node: can_compile(node, device)):
        if compilable:
            part = _subgraph(graph, list(group), last_reader)
            # Kept without the indexes that compiling builds, which the collector would scan.
            yield Compiled(part.replace(part.nodes), _CompiledRun(part, device))
        else:
            yield from (_decomposed(node, device) or node for node in group)


def can_compile(node: Node, device: Device) -> bool:
    # check_numerics must see the result of every kernel.
    if flags.check_numerics or not device.call(device.backend.can_compile, node):
        return False
    return not is_users(node, device)


def is_users(node: Node, device: Device) -> bool:
    """Whether a user's kernel takes this node, or a piece of it."""
    if kernels_for(node.op, device.name) and borrows_compiler(device.name, type(device.backend)):
        return has_kernel(_request(node), device)
    return may_reach_override(node.op, device) and reaches_override(_request(node), device)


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


def _subgraph(graph: Graph, nodes: list[Node], last_reader: Mapping[Value, Node | None]) -> Graph:
    """`nodes` are consecutive, so a value that leaves them is last read outside them."""
    inside = set(nodes)
    used = dict.fromkeys([value for node in nodes for value in node.operands()])
    made = dict.fromkeys([value for node in nodes for value in node.outputs])
    inputs = [v for v in used if not v.is_constant and v not in made]
    outputs = [v for v in made if v in last_reader and last_reader[v] not in inside]
    # In the graph's own order where possible, so that a plan of one step need not sort them.
    if len(inputs) == len(graph.inputs) and set(inputs) == set(graph.inputs):
        inputs = list(graph.inputs)
    if len(outputs) == len(graph.outputs) and set(outputs) == set(graph.outputs):
        outputs = list(graph.outputs)
    part = Graph(inputs, nodes, outputs)
    part._whole = graph
    return part


class _PlainFunction(CompiledGraph):
    """Any other callable from `Backend.compile`. It may have the same members without the class."""

    def __init__(self, function: Callable[..., tuple[Any, ...]]) -> None:
        self._function = function
        self._timed = getattr(function, "timed", None)
        self.gives_new_arrays = bool(getattr(function, "gives_new_arrays", False))

    @override
    def __call__(self, *handles: Any) -> tuple[Any, ...]:
        return self._function(*handles)

    @override
    def timed(self, *handles: Any) -> tuple[tuple[Any, ...], list[tuple[str, float]]]:
        return self._timed(*handles) if self._timed else super().timed(*handles)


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
        made = device.call(device.backend.compile, graph)
        self._compiled = made if isinstance(made, CompiledGraph) else _PlainFunction(made)
        self.gives_new_arrays = device.host_memory and self._compiled.gives_new_arrays

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        device = self._device
        if current_scope().recorders:
            return self._observed(inputs)
        handles = [tensor._storage.handle_on(device) for tensor in inputs]
        return device.call(lambda: self._adopted(self._compiled(*handles)))

    def _adopted(self, results: Any) -> list[Tensor]:
        storages = adopt_results("A compiled graph", self._device, results, self._specs)
        return [Tensor(storage, self._device.name) for storage in storages]

    def _observed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        device = self._device
        stage_reshapes(inputs, device)
        stopwatch = Stopwatch(device)
        handles = [tensor._storage.handle_on(device) for tensor in inputs]

        def run() -> tuple[list[Tensor], list[tuple[str, float]]]:
            results, steps = self._compiled.timed(*handles)
            return self._adopted(results), steps

        tensors, steps = device.call(run)
        seconds, moved, start = stopwatch.stop()
        for name, taken in steps or [(self._name, seconds)]:
            report(Record(name, device.name, "native", "compiled", taken, moved, start))
            moved, start = 0, start + taken
        return tensors
