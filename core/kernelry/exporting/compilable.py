"""Making a graph one that the backend compiles whole, with nothing left for Python to do."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from typing_extensions import override

from kernelry.engine.data.dims import Dim, Length
from kernelry.engine.data.dtypes import float64, int64
from kernelry.engine.data.spec import Spec, map_inputs
from kernelry.engine.data.tables import Table, is_shape, places_of
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import IndexingError, ModelError
from kernelry.engine.registry.backends import current_device
from kernelry.formats.resampling import Portable
from kernelry.graph.ir import Graph, Value
from kernelry.graph.nested.nodes import bodies_of
from kernelry.graph.plans.placement import Placement
from kernelry.graph.plans.plan import legal_graph
from kernelry.graph.rewriting import Rewriter, live_nodes
from kernelry.ops.arrangement import stack
from kernelry.ops.creation import asarray, astype, steps_of
from kernelry.ops.cumulative import cumulative_sum
from kernelry.ops.manipulation import broadcast_to, reshape


class NeedsPython(ModelError):
    """`ops` are those that the backend does not compile."""

    def __init__(self, message: str, ops: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.ops = ops


def legal(graph: Graph) -> Graph:
    """With each node that the backend does not compile inlined, or else an error."""
    placement = Placement(current_device(), compiling=True)
    graph = legal_graph(graph, placement)[0]
    if refused := Counter(_refused(graph, placement)):
        listed = (f"{op} ({n} node{'s' * (n > 1)})" for op, n in sorted(refused.items()))
        raise NeedsPython(f"it needs Python for {', '.join(listed)}.", frozenset(refused))
    return graph


def _refused(graph: Graph, placement: Placement) -> list[str]:
    ops = []
    for node in graph.nodes:
        if not placement.compiles(node):
            inner = [op for body in bodies_of(node).values() for op in _refused(body, placement)]
            ops += inner or [str(node.op)]
    return ops


def compilable(
    graph: Graph, constants: Callable[[Graph], Graph]
) -> tuple[Graph, dict[Value, Length]]:
    """Nodes compute its tables, from scalars for their lengths, which become further inputs."""
    graph, new = legal(constants(graph)), _TableWriter()
    used = [*(x for node in graph.nodes for x in node.operands()), *graph.outputs]
    if tables := [x for x in dict.fromkeys(used) if x._table]:
        new._renamed |= {x: new.written(x) for x in tables}
        for node in graph.nodes:
            new._keep(node)
        outputs = [*map(new.renamed, graph.outputs)]
        inputs = [*graph.inputs, *new.scalars.values()]
        graph = legal(Graph(inputs, live_nodes(new.nodes, outputs), outputs))
    _check_indices(graph)
    return graph, {value: length for length, value in new.scalars.items()}


def _check_indices(graph: Graph) -> None:
    """An axis that is too short for a constant index is a length that the model does not take."""
    for node in graph.nodes:
        if node.op in ("GatherV2", "Resample", "Scatter") and node.traits.built_in:
            indices, length = node.inputs["indices"], node.inputs["x"].shape[node.attrs["axis"]]
            if indices.is_constant and indices.size and type(length) is int:
                for index in map(int, (indices.constant.min(), indices.constant.max())):
                    if not -length <= index < length:
                        raise IndexingError(
                            f"{node.op}: index {index} is out of range for a length of {length}."
                        )


def _counting(count: Length) -> Tensor:
    return cumulative_sum(broadcast_to(asarray(1, int64), (count,))) - 1


class _TableWriter(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.scalars: dict[Length, Value] = {}
        self._written: dict[Value, Value] = {}

    @override
    def add(self, op: str, inputs: Any, attrs: Any) -> tuple[Value, ...]:
        return super().add(op, map_inputs(self.written, inputs), attrs)

    def written(self, value: Value) -> Value:
        if value._table is None:
            return value
        if value not in self._written:
            with self.recording():
                y = reshape(astype(self._computed(value._table), value.dtype), value.shape)
            self._written[value] = self.written(self.value_of(y))
        return self._written[value]

    def _computed(self, table: Table) -> Tensor:
        if isinstance(table.make, Portable):
            return table.make.traced(*table.lengths)
        if table.make is int:
            return self._scalar(*table.lengths)
        if is_shape(table):
            return stack([*map(self._scalar, table.items())])
        if table.make is places_of:
            return _counting(table.spec.size)
        if table.make is not steps_of:
            raise NeedsPython(f"it needs Python for a {table.spec} table of its free lengths.")
        given: Any = table.lengths
        start, step, count, dtype = given
        places = _counting(count)
        if float in (type(start), type(step)) or dtype.kind == "f":
            places = astype(places, float64)
        start, step = (astype(self._scalar(x), places.dtype) for x in (start, step))
        return places * step + start

    def _scalar(self, number: Any) -> Tensor:
        if type(number) is not Dim:
            return asarray(number, float64 if type(number) is float else int64)
        return self.tensor_of(self.scalars.setdefault(number, Value(Spec((), int64))))
