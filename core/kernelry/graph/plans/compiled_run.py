"""A run of nodes that the backend has compiled."""

from collections.abc import Callable, Sequence
from typing import Any

from typing_extensions import override

from kernelry.engine.data.reshapes import stage_reshapes
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import BackendError
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.profile import Record, Stopwatch, report
from kernelry.engine.execution.results import adopt_results
from kernelry.engine.execution.scope import current_scope
from kernelry.engine.registry.backend import CompiledGraph
from kernelry.graph.ir import Graph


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


class CompiledRun:
    """Calls what `Backend.compile` returned, on tensors."""

    def __init__(self, graph: Graph, device: Device, compiled: CompiledGraph) -> None:
        self._device = device
        self._specs = tuple(value.spec for value in graph.outputs)
        products = (node for node in graph.nodes if node.traits.kind == "product")
        self._name = next(products, graph.nodes[0])._name
        self._compiled = compiled
        # For each output, whether nothing else can refer to its memory.
        self.unshared = [device.host_memory and compiled.gives_new_arrays] * len(self._specs)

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
