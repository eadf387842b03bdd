"""A run of nodes that the backend has compiled."""

from collections.abc import Callable, Sequence
from typing import Any

from typing_extensions import override

from kernelry.engine.data.dims import Dim, has_dims
from kernelry.engine.data.reshapes import stage_reshapes
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import BackendError, Declined
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.profile import Record, Stopwatch, report
from kernelry.engine.execution.results import adopt_results
from kernelry.engine.execution.scope import changed, current_scope, revision
from kernelry.engine.registry.backend import CompiledGraph
from kernelry.graph.ir import Graph, Schedule
from kernelry.ops.layers.cache import UPDATE_CACHE


def compile_run(graph: Graph, device: Device) -> "CompiledRun | None":
    """None if the backend declines the graph."""
    for node in graph.nodes:
        for value in node.operands():
            if value._storage is not None:
                value._storage.stage(device)
    made = device.call(device.backend.compile, graph)
    if made is None or made is NotImplemented:
        return None
    if not callable(made):
        raise BackendError(
            f"Backend {device.name!r}: compile returned {made!r}. Return a kr.CompiledGraph, a "
            "function of the inputs' handles, or None to decline the graph."
        )
    return CompiledRun(
        graph, device, made if isinstance(made, CompiledGraph) else _PlainFunction(made)
    )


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


def _current(specs: Sequence[Spec]) -> Callable[[], tuple[Spec, ...]]:
    """Gives them with the numbers of the call in progress."""
    if not has_dims(fixed := tuple(specs)):
        return lambda: fixed
    places = {spec: i for i, spec in enumerate(dict.fromkeys(specs))}
    shapes = [(Dim.evaluator(shape), dtype) for shape, dtype in places]
    order = [places[x] for x in specs]

    def current() -> tuple[Spec, ...]:
        distinct = [Spec(shape(), dtype) for shape, dtype in shapes]
        return tuple([distinct[i] for i in order])

    return current


class CompiledRun:
    """Calls what `Backend.compile` returned, on tensors."""

    def __init__(self, graph: Graph, device: Device, compiled: CompiledGraph) -> None:
        self._device, self._parts = device, (graph.inputs, graph.nodes, graph.outputs)
        specs = tuple(value.spec for value in graph.outputs)
        # Where an input is donated: its place, by that of the output which may be the same handle.
        self._donations = {
            graph.outputs.index(node.output): graph.inputs.index(node.inputs["cache"])
            for node in graph.nodes
            if node.op == UPDATE_CACHE and node.attrs["donated"]
            if node.output in graph.outputs and node.inputs["cache"] in graph.inputs
        }
        self._others = [i for i in range(len(specs)) if i not in self._donations]
        self._specs, self._other_specs = _current(specs), _current([specs[i] for i in self._others])
        products = (node for node in graph.nodes if node.traits.kind == "product")
        self._name = next(products, graph.nodes[0])._name
        self._compiled = compiled
        # For each output, whether nothing else can refer to its memory.
        self.unshared = [device.host_memory and compiled.gives_new_arrays] * len(specs)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        device = self._device
        try:
            if current_scope().recorders:
                return self._observed(inputs)
            handles = [tensor._storage.handle_on(device) for tensor in inputs]
            return device.call(lambda: self._adopted(self._compiled(*handles), inputs, handles))
        except Declined:
            # This call goes node by node, and the next gets a new plan.
            revision.advance()
        graph = Graph(*self._parts)
        with changed(backend=device.name):
            return Schedule(graph, graph.nodes).run(inputs)

    def _adopted(self, results: Any, inputs: Sequence[Tensor], handles: list[Any]) -> list[Tensor]:
        donations = self._donations
        if not donations or not all(results[i] is handles[at] for i, at in donations.items()):
            return self._tensors(results, self._specs())
        # A decoder has dozens, and they keep their tensors.
        others = iter(self._tensors(tuple([results[i] for i in self._others]), self._other_specs()))
        return [
            inputs[donations[i]] if i in donations else next(others) for i in range(len(results))
        ]

    def _tensors(self, results: Any, specs: tuple[Spec[Any], ...]) -> list[Tensor]:
        storages = adopt_results("A compiled graph", self._device, results, specs)
        return [Tensor(storage, self._device.name) for storage in storages]

    def _observed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        device = self._device
        stage_reshapes(inputs, device)
        stopwatch = Stopwatch(device)
        handles = [tensor._storage.handle_on(device) for tensor in inputs]

        def run() -> tuple[list[Tensor], list[tuple[str, float]]]:
            results, steps = self._compiled.timed(*handles)
            return self._adopted(results, inputs, handles), steps

        tensors, steps = device.call(run)
        seconds, moved, start = stopwatch.stop()
        for name, taken in steps or [(self._name, seconds)]:
            report(Record(name, device.name, "native", "compiled", taken, moved, start))
            moved, start = 0, start + taken
        return tensors
