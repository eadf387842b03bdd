"""A graph made ready to run on the current backend.

    graph       Conv2D  Gelu           Sort  Mean      the backend compiles Conv2D, Multiply and
    legalized   Conv2D  Multiply Erf Add Multiply ...  Add, and has a kernel for Sort
    plan        [Conv2D Multiply]  {Erf}  [Add Multiply]  Sort  {Mean}

Each run in brackets goes to `Backend.compile` as a graph of its own, and each in braces becomes a
plan of the backend that this one forwards to. Any other node is dispatched like an eager call.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.dispatch import mention_float64
from kernelry.engine.execution.scope import changed
from kernelry.engine.registry.backends import current_device, device_of, get_backend
from kernelry.graph.ir import Compiled, Graph, Node, Schedule, Value
from kernelry.graph.nested.nodes import is_nested, with_bodies
from kernelry.graph.optimizer import PASSES, optimize
from kernelry.graph.passes.tidy_loops import tidy_loops
from kernelry.graph.plans.compiled_run import CompiledRun, compile_run
from kernelry.graph.plans.host_loops import host_loop
from kernelry.graph.plans.host_run import HostRun
from kernelry.graph.plans.legalization import Origin, legalize
from kernelry.graph.plans.partition import partition
from kernelry.graph.plans.piece_records import Runner, as_compiled, as_piece, by_node, grouping
from kernelry.graph.plans.placement import Place, Placement
from kernelry.graph.support import request_of


class Plan:
    def __init__(self, graph: Graph, declined: bool = False, is_body: bool = False) -> None:
        """If `declined`, the backend has seen this graph and does not compile it."""
        self.graph, device = graph, current_device()
        placement = Placement(device, compiling=not declined)
        graph, origins = legal_graph(graph, placement, not declined and not is_body)
        steps = list(_steps(graph, placement, origins))
        self.run: Runner = Schedule(graph, steps).run
        # One compiled run needs no schedule, which would add a seventh to a small jitted call
        # (benchmarks/eager.py).
        only = steps[0] if len(steps) == 1 else None
        is_run = isinstance(only, Compiled) and isinstance(only.function, CompiledRun)
        if isinstance(only, Compiled) and is_run and only.outputs == graph.outputs:
            is_whole = only.graph.inputs == graph.inputs
            self.run = only.function if is_whole else _on_own_inputs(only, graph)
        if origins:
            self.run = partial(grouping, device.name, self.run)
        # For each output, whether nothing else can refer to its memory.
        self.unshared = _unshared(graph, steps)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.run(inputs)


def legal_graph(
    graph: Graph, placement: Placement, with_passes: bool = True
) -> tuple[Graph, dict[Value, Origin]]:
    graph = _after_passes(graph, placement.device) if with_passes else graph
    return legalize(_with_legal_bodies(graph, placement), placement)


def _on_own_inputs(step: Compiled, graph: Graph) -> Runner:
    tables = [x for x in step.graph.inputs if x._table and x not in graph.inputs]
    places = {value: i for i, value in enumerate([*graph.inputs, *tables])}
    order, function = [places[value] for value in step.graph.inputs], step.function

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        given = [
            *inputs,
            *[Tensor(x._table.converted(), get_backend()) for x in tables if x._table],
        ]
        return [*function([given[i] for i in order])]

    return run


def _with_legal_bodies(graph: Graph, placement: Placement) -> Graph:
    """So that a backend can tell whether it compiles all of a loop."""

    def legal(body: Graph) -> Graph:
        return legalize(_with_legal_bodies(body, placement), placement)[0]

    if not any(map(is_nested, graph.nodes)):
        return graph
    # Pieces may bring tables, which a compiled body can only have as captures.
    return tidy_loops(with_bodies(graph, legal))


def _needs_host(node: Node, placement: Placement) -> bool:
    return is_nested(node) and not placement.takes(node)


def _after_passes(graph: Graph, device: Device) -> Graph:
    # A backend that is older than `Backend.passes` may keep something else under that name.
    passes = device.backend.passes
    if not passes or not isinstance(passes, list | tuple):
        return graph
    for each in passes:
        if not callable(each) and not (isinstance(each, str) and each in PASSES):
            message = (
                f"The passes of backend {device.name!r} are not run, because {each!r} is neither a "
                f"function of a graph nor one of {', '.join(PASSES)}."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return graph
    return optimize(graph, passes)


def _unshared(graph: Graph, steps: Sequence[Node | Compiled]) -> list[bool]:
    """A step that gives anything but new arrays may give a view of anything that it reads."""
    new: set[Value] = set()
    for step in steps:
        unshared = step.unshared if isinstance(step, Compiled) else ()
        if unshared and all(unshared):
            new.update(step.outputs)
        else:
            new.difference_update(step.operands())
    counts = Counter(graph.outputs)
    return [value in new and counts[value] == 1 for value in graph.outputs]


def _steps(
    graph: Graph, placement: Placement, origins: Mapping[Value, Origin]
) -> Iterator[Node | Compiled]:
    runs = partition(graph, placement.places(graph))
    last_reader: dict[Value, Node | None]
    last_reader = {x: node for _, nodes in runs for node in nodes for x in node.operands()}
    last_reader.update(dict.fromkeys(graph.outputs))
    for place, run in runs:
        for nodes in ([node] for node in run) if place is Place.DISPATCHED else [run]:
            own = [origins.get(node.output) for node in nodes] if origins else []
            if place is Place.DISPATCHED and not any(own) and not _needs_host(nodes[0], placement):
                yield nodes[0]
                continue
            part = _subgraph(graph, nodes, last_reader)
            function = _runner(place, part, placement, origins)
            unshared = getattr(function, "unshared", ())
            function = _with_records(place, own, function)
            # Kept without the indexes that compiling builds, which the collector would scan.
            yield Compiled(part.replace(part.nodes), function, unshared)


def _runner(
    place: Place, part: Graph, placement: Placement, origins: Mapping[Value, Origin]
) -> Runner:
    device = placement.device
    if place is Place.COMPILED:
        linked = part.replace([placement.linked(node) for node in part.nodes])
        linked._whole = part._whole
        return compile_run(linked, device) or Plan(part, declined=True)
    if place is Place.DISPATCHED and _needs_host(node := part.nodes[0], placement):
        whole = Graph([*node.operands()], [node], node.outputs)
        return Schedule(part, [Compiled(whole, host_loop(node, partial(Plan, is_body=True)))]).run
    if place is Place.DISPATCHED:
        return Schedule(part, part.nodes).run
    calls, host = [], device_of(str(device.backend.forward_to)).name
    for node in part.nodes:
        if route := placement.route(node):
            mention_float64(request_of(node), route, device)
            calls.append((node.op, route.reason, int(node.output in origins)))
    with changed(backend=host):
        return HostRun(Plan(part), host, calls)


def _with_records(place: Place, origins: list[Origin | None], run: Runner) -> Runner:
    """`origins` has an entry for each node."""
    inlined = [origin for origin in origins if origin]
    if not inlined:
        return run
    if place is Place.DISPATCHED:
        return partial(as_piece, inlined[0], run)
    return (
        partial(by_node, origins, run)
        if place is Place.HOST
        else partial(as_compiled, inlined, run)
    )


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
    part._whole = graph._whole or graph
    return part
