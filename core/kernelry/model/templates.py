"""Graph templates: tracing and optimizing a model once for many input shapes.

    run on x[1, 8]      traced with plain numbers
    run on x[1, 12]     axis 1 has changed, so it is traced once more, as x[1, n]:
                            y = Slice(x, size=(1, n - 2))    if n >= 2
    run on x[1, 20]     20 >= 2 holds, so 18 is filled in, and nothing is traced

`n` is a `Length`, which notes on its tape all arithmetic done with it, and each comparison with
its outcome: a guard. The graph holds for all lengths that pass the same guards, and others get a
template of their own. Code that needs the number itself raises `NumberNeeded`, and that shape is
traced with plain numbers.

Where a model pauses for a count (see `stages`), the next stage leaves that free too. The backend
always gets a graph of plain numbers, and compiles it for each shape.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from typing_extensions import override

from kernelry.engine.data.length_tensors import Lengths, computed, lengths_tensor, listed
from kernelry.engine.data.lengths import Length, LengthTape, NumberNeeded, has_lengths, with_numbers
from kernelry.engine.data.spec import Inputs, Spec, each_input, map_inputs
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.routing import Request
from kernelry.graph import constants
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Rewriter, live_nodes
from kernelry.graph.tracing import Trace, constant_storage
from kernelry.model.stages import (
    Pause,
    Place,
    Stage,
    StepTrace,
    Work,
    build_stage,
    stage_of,
    traced,
)

Improve = Callable[[Graph], Graph]

# Making one costs a little more than a graph for one shape, so attempts are limited.
_MAX_TEMPLATES = 16
_MAX_FAILURES = 2
_MAX_COUNTS = 8


class _OpenTrace(StepTrace):
    """For inputs with free lengths. A tensor of those is one more input, if a kernel needs it."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths: dict[Value, Lengths] = {}

    @override
    def value_of(self, tensor: Tensor) -> Value:
        if not isinstance(tensor._storage, Lengths):
            return super().value_of(tensor)
        value = Value(tensor._storage.spec)
        self.lengths[value] = tensor._storage
        return value

    @override
    def call(self, request: Request, inputs: Inputs) -> Sequence[Tensor]:
        storages = map_inputs(constant_storage, inputs)
        if not any(isinstance(storage, Lengths) for storage in each_input(storages)):
            return super().call(request, inputs)
        known = None not in each_input(storages)
        if known and (result := computed(request, storages)) is not None:
            return [result]
        return super().call(request, inputs)

    @override
    def graph(self, inputs: Sequence[Value], results: Sequence[Value]) -> Graph:
        return super().graph([*inputs, *self.lengths], results)

    @override
    def check_wait(self, awaited: Sequence[Value], inputs: Sequence[Value]) -> None:
        sources = {*awaited, *(x for n in live_nodes(self.nodes, awaited) for x in n.operands())}
        if sources.isdisjoint(inputs):
            raise NumberNeeded  # with plain numbers it is a constant, and needs no pause

    @staticmethod
    @override
    def folded(request: Request, inputs: Inputs) -> Sequence[Storage] | None:
        if any(isinstance(tensor._storage, Lengths) for tensor in each_input(inputs)):
            return None
        return Trace.folded(request, inputs)


class GraphTemplate:
    """The first stage of `work`, whose lengths are `pattern`: numbers, and those free in `tape`."""

    def __init__(
        self, work: Work, pattern: Sequence[Any], tape: LengthTape, improve: Improve, fold: bool
    ) -> None:
        self._pattern, self._tape, self._fold = pattern, tape, fold
        trace = _OpenTrace()
        graph, self._pause = traced(work, improve, trace)
        self._graph, self._lengths = graph, trace.lengths
        if self._pause and not awaits_counts(self._pause):
            raise NumberNeeded  # what follows is traced for each value, so with plain numbers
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

    def stage_for(self, lengths: Sequence[int], compiled: bool) -> Stage | None:
        pairs = list(zip(self._pattern, lengths, strict=True))
        if any(type(own) is int and own != given for own, given in pairs):
            return None
        numbers = self._tape.replay([given for own, given in pairs if type(own) is not int])
        if numbers is None:
            return None
        pause = self._pause and _filled_pause(self._pause, numbers)
        return stage_of(self._filled(numbers), compiled, pause)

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


class GraphTemplates:
    """Those of one piece of work, for all its lengths. One thread uses it at a time.

    `pattern` is that work, where any lengths that an earlier stage left free are still so.
    `counts` are the constants and answers that are taken as lengths too.
    """

    def __init__(
        self, pattern: Work, improve: Improve, fold: bool, counts: Sequence[str | Place] = ()
    ) -> None:
        self._improve, self._fold = improve, fold
        inherited = [key for key, x in _given(pattern).items() if type(x._storage) is Lengths]
        self._counts = [*inherited, *counts]
        self._first = _lengths(pattern, self._counts)
        self._inherited = {i for i, n in enumerate(self._first) if type(n) is not int}
        # Waiting for a count to change would trace all later stages once more for each.
        awaited = range(len(_lengths(pattern, inherited)), len(self._first))
        self._changed = set(awaited if self._inherited else ())
        self._templates: list[GraphTemplate] = []
        self._failures = 0

    def stage_for(self, work: Work, compiled: bool) -> Stage:
        lengths = _lengths(work, self._counts)
        try:
            for template in self._templates:
                if stage := template.stage_for(lengths, compiled):
                    return stage
        except ValueError:  # tracing with plain numbers will name the node at fault
            return build_stage(work, self._improve, compiled)
        fixed = [i for i in range(len(lengths)) if i not in self._inherited]
        self._changed.update(i for i in fixed if lengths[i] != self._first[i])
        # Ops and passes single out 0 and 1, so nothing is gained by leaving those free.
        free = sorted(self._inherited.union(i for i in self._changed if lengths[i] > 1))
        has_room = len(self._templates) < _MAX_TEMPLATES and self._failures < _MAX_FAILURES
        if free and has_room and (new := self._template(work, free)):
            self._templates.append(new)
            return self.stage_for(work, compiled)
        # With plain numbers a step may make other calls, so it must ask for its answers anew.
        plain = replace(work, answers={}) if self._inherited else work
        stage = build_stage(plain, self._improve, compiled)
        # Only now, since shapes that do not fit the model say nothing about others.
        self._failures += bool(free and has_room)
        return stage

    def _template(self, work: Work, free: list[int]) -> GraphTemplate | None:
        lengths = _lengths(work, self._counts)
        tape = LengthTape([lengths[i] for i in free])
        for i, stand_in in zip(free, tape.free, strict=True):
            lengths[i] = stand_in
        try:
            opened = _with_lengths(work, self._counts, iter(lengths))
            return GraphTemplate(opened, lengths, tape, self._improve, self._fold)
        except (NumberNeeded, Exception):
            return None  # if the fault is real, tracing with plain numbers will raise it


def later_templates(
    pause: Pause, data: Sequence[bytes], improve: Improve, fold: bool
) -> GraphTemplates:
    """For all that follows `pause`, or any other of its origin. It must await only counts."""
    origin = pause.origin or pause
    return GraphTemplates(origin.resume(data), improve, fold, [*pause.awaited])


def awaits_counts(pause: Pause) -> bool:
    """Whether it waits for nothing but a few integers or truth values, such as a shape."""
    specs = (pause.origin or pause).awaited.values()
    return all(
        spec.dtype.kind in "ib" and not has_lengths(spec.shape) and 0 < spec.size <= _MAX_COUNTS
        for spec in specs
    )


def _given(work: Work) -> dict[str | Place, Tensor]:
    return {**work.constants, **work.answers}  # type: ignore[dict-item]


def _lengths(work: Work, counts: Sequence[str | Place]) -> list[Any]:
    given = _given(work) if counts else {}
    items = [n if type(n) is Length else int(n) for key in counts for n in listed(given[key])]
    return [n for spec in work.variables.values() for n in spec.shape] + items


def _with_lengths(work: Work, counts: Sequence[str | Place], lengths: Iterator[Any]) -> Work:
    specs = {k: Spec(tuple(islice(lengths, v.ndim)), v.dtype) for k, v in work.variables.items()}
    given = _given(work)
    for key in counts:
        x = given[key]
        if has_lengths(items := tuple(islice(lengths, x.size))):
            given[key] = lengths_tensor(np.fromiter(items, object).reshape(x.shape), x.dtype)
    return _with_given(work, specs, given)


def _with_given(work: Work, specs: Mapping[Any, Spec], given: Mapping[str | Place, Tensor]) -> Work:
    known, answers = ({key: given[key] for key in keys} for keys in (work.constants, work.answers))
    return replace(work, variables=specs, constants=known, answers=answers)  # type: ignore[arg-type]


def _filled_pause(pause: Pause, numbers: Sequence[int]) -> Pause:
    def filled(specs: Mapping[Any, Spec]) -> dict[Any, Spec]:
        return {key: Spec(with_numbers(v.shape, numbers), v.dtype) for key, v in specs.items()}

    given = _given(pause.work)
    for key, x in given.items():
        if isinstance(x._storage, Lengths):
            given[key] = Tensor(constants.interned(x._storage.filled(numbers)), x.device)
    work = _with_given(pause.work, filled(pause.work.variables), given)
    return Pause(filled(pause.awaited), work, pause)
