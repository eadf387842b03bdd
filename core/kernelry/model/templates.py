"""Tracing and optimizing once for many input shapes.

The lengths that have changed from call to call are left free, as `Length`s. The graph that results
holds for all shapes for which the tape replays, and only needs its numbers filled in.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from kernelry.engine.lengths import NumberNeeded, Tape, has_lengths, with_numbers
from kernelry.engine.routing import Request
from kernelry.engine.spec import Inputs, Spec, each_input, map_inputs
from kernelry.engine.storage import Storage
from kernelry.engine.tensor import Tensor
from kernelry.graph import constants
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.length_tensors import Lengths, computed
from kernelry.graph.rewriting import Rewriter, live_nodes
from kernelry.graph.tracing import Trace, constant_storage
from kernelry.model.stages import Stage, Work, build_stage, stage_of

Improve = Callable[[Graph], Graph]

# Making one costs a little more than a graph for one shape, so attempts are limited.
_MAX_TEMPLATES = 16
_MAX_FAILURES = 2


class _OpenTrace(Trace):
    """For inputs with free lengths. A tensor of those is one more input, if a kernel needs it."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths: dict[Value, Lengths] = {}

    def value_of(self, tensor: Tensor) -> Value:
        if not isinstance(tensor._storage, Lengths):
            return super().value_of(tensor)
        value = Value(tensor._storage.spec)
        self.lengths[value] = tensor._storage
        return value

    def call(self, request: Request, inputs: Inputs) -> Sequence[Tensor]:
        storages = map_inputs(constant_storage, inputs)
        if not any(isinstance(storage, Lengths) for storage in each_input(storages)):
            return super().call(request, inputs)
        known = None not in each_input(storages)
        if known and (result := computed(request, storages)) is not None:
            return [result]
        return super().call(request, inputs)

    @staticmethod
    def folded(request: Request, inputs: Inputs) -> Sequence[Storage] | None:
        if any(isinstance(tensor._storage, Lengths) for tensor in each_input(inputs)):
            return None
        return Trace.folded(request, inputs)


def _open_graph(work: Work) -> tuple[Graph, dict[Value, Lengths]]:
    """All of `work`, whose shapes have free lengths, and what its last inputs stand for."""
    trace, inputs = _OpenTrace(), [Value(spec) for spec in work.variables.values()]
    values = {
        **work.constants,
        **dict(zip(work.variables, map(trace.tensor_of, inputs), strict=True)),
    }
    with trace.recording():
        for step in work.steps:
            step.apply(values)
    results = [trace.value_of(values[name]) for name in work.outputs]
    graph = Graph([*inputs, *trace.lengths], live_nodes(trace.nodes, results), results)
    return graph, trace.lengths


class Template:
    """The graph of `work`, whose variables' shapes hold the free lengths of `tape`."""

    def __init__(self, work: Work, tape: Tape, improve: Improve, fold: bool) -> None:
        self._tape, self._fold = tape, fold
        self._pattern = [n for spec in work.variables.values() for n in spec.shape]
        graph, self._lengths = _open_graph(work)
        self._graph = improve(graph)
        if tape.spoiled:
            raise NumberNeeded
        made = [value for node in self._graph.nodes for value in node.outputs]
        # Few specs differ, so each is filled in once.
        self._specs = {repr(value.spec): value.spec for value in (*graph.inputs, *made)}
        self._spec_keys = {value: repr(value.spec) for value in (*graph.inputs, *made)}
        self._open = {n for n in self._graph.nodes if has_lengths(tuple(n.attrs.values()))}
        # The values that become constants once the numbers are known.
        known = set(self._lengths)
        for node in self._graph.nodes:
            if all(value.is_constant or value in known for value in node.operands()):
                known.update(node.outputs)
        self._known = known

    def graph_for(self, lengths: Sequence[int]) -> Graph | None:
        """`lengths` are those of all inputs, in order."""
        pairs = list(zip(self._pattern, lengths, strict=True))
        if any(type(own) is int and own != given for own, given in pairs):
            return None
        numbers = self._tape.replay([given for own, given in pairs if type(own) is not int])
        return None if numbers is None else self._filled(numbers)

    def _filled(self, numbers: Sequence[int]) -> Graph:
        specs = {
            key: Spec(with_numbers(shape, numbers), dtype)
            for key, (shape, dtype) in self._specs.items()
        }
        new = {value: Value(specs[key]) for value, key in self._spec_keys.items()}
        for value, storage in self._lengths.items():
            data = constants.interned(storage.filled(numbers))
            new[value] = Value(data.spec, data)

        def renamed(value: Value) -> Value:
            return new.get(value, value)

        rewriter = Rewriter()
        for node in self._graph.nodes:
            inputs, attrs = map_inputs(renamed, node.inputs), node.attrs
            if node in self._open:
                attrs = {name: with_numbers(given, numbers) for name, given in attrs.items()}
            if self._fold and node.output in self._known:
                new.update(zip(node.outputs, rewriter.add(node.op, inputs, attrs), strict=True))
            else:
                rewriter.nodes.append(
                    Node(node.op, inputs, attrs, tuple(map(renamed, node.outputs)))
                )
        given = [new[value] for value in self._graph.inputs if value not in self._lengths]
        return Graph(given, rewriter.nodes, [*map(renamed, self._graph.outputs)])


class Templates:
    """Those of `work`, for inputs of its ranks and dtypes. One thread uses it at a time."""

    def __init__(self, work: Work, improve: Improve, fold: bool) -> None:
        self._work, self._improve, self._fold = work, improve, fold
        self._first = _lengths(work.variables)
        self._changed: set[int] = set()
        self._templates: list[Template] = []
        self._failures = 0

    def stage_for(self, variables: Mapping[str, Spec], compiled: bool) -> Stage:
        lengths = _lengths(variables)
        for template in self._templates:
            if graph := template.graph_for(lengths):
                return stage_of(graph, compiled)
        self._changed.update(i for i, n in enumerate(lengths) if n != self._first[i])
        # Ops and passes single out 0 and 1, so nothing is gained by leaving those free.
        free = [i for i in sorted(self._changed) if lengths[i] > 1]
        has_room = len(self._templates) < _MAX_TEMPLATES and self._failures < _MAX_FAILURES
        if free and has_room and (new := self._template(variables, free)):
            self._templates.append(new)
            return self.stage_for(variables, compiled)
        stage = build_stage(replace(self._work, variables=variables), self._improve, compiled)
        # Only now, since shapes that do not fit the model say nothing about others.
        self._failures += bool(free and has_room)
        return stage

    def _template(self, variables: Mapping[str, Spec], free: list[int]) -> Template | None:
        lengths: list[Any] = _lengths(variables)
        tape = Tape([lengths[i] for i in free])
        for i, stand_in in zip(free, tape.free, strict=True):
            lengths[i] = stand_in
        pattern = iter(lengths)
        specs = {k: Spec(tuple(islice(pattern, v.ndim)), v.dtype) for k, v in variables.items()}
        try:
            return Template(replace(self._work, variables=specs), tape, self._improve, self._fold)
        except (NumberNeeded, Exception):
            return None  # if the fault is real, tracing with plain numbers will raise it


def _lengths(variables: Mapping[str, Spec]) -> list[int]:
    return [n for spec in variables.values() for n in spec.shape]
