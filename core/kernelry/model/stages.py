"""Tracing a model into stages: one graph, or more where a shape depends on the inputs' values.

    mask = Greater(x, 0)        stage 1: x -> (count, mask)
    at = NonZero(mask)          pause: the shape of `at` needs count
    y = Mul(at, 2)              stage 2, for count = 3: mask -> y

Tracing has no data, so an importer that reads some raises `DataNeeded`. The graph so far becomes
a `Stage`. Its results are the awaited value and all that later steps read, and the steps that
remain become the `Work` of a `Pause`. The model runs the stage, resumes the pause with the number
that it got, and traces on from the same step.

The count has no name in the file, so it is known by its `Place` among that step's kernel calls.
When the step makes that call again it is handed the number, its "answer", and so gets past the
read. The call's other results, such as the boxes that it counted, are passed on by their places,
so it does not run twice. PyTorch calls such a pause a graph break.
"""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from typing_extensions import override

from kernelry.engine.data.conversion import borrow
from kernelry.engine.data.length_tensors import Table
from kernelry.engine.data.spec import Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.routing import Request
from kernelry.formats.program import Step
from kernelry.graph import constants
from kernelry.graph.ir import Graph, Schedule, Value
from kernelry.graph.plans.plan import Plan
from kernelry.graph.rewriting import live_nodes
from kernelry.graph.tracing import DataNeeded, Trace, constant_storage

Runner: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]
# A value inside a step: the number of its kernel call within the step, and of the output.
Place: TypeAlias = tuple[int, int]

# Each answer costs another run of the step so far. Past this many, its inputs are awaited.
_MAX_ANSWERS = 8


@dataclass(frozen=True, eq=False)
class Work:
    """What remains to be done. `variables` are passed in order when it runs.

    `answers` are values that the first step computes and then reads, such as a count.
    """

    steps: Sequence[Step]
    outputs: Sequence[str]
    variables: Mapping[Any, Spec]  # by name or by Place
    constants: Mapping[str, Tensor]
    answers: Mapping[Place, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Pause:
    """Work that waits for data. A stage's results are the `awaited` values, then the variables."""

    awaited: Mapping[str | Place, Spec]
    work: Work
    # The pause with free lengths that this one was filled in from, if any.
    origin: "Pause | None" = None

    def resume(self, data: Sequence[bytes]) -> Work:
        known, answers = dict(self.work.constants), dict(self.work.answers)
        for (key, spec), raw in zip(self.awaited.items(), data, strict=True):
            tensor = borrow("run", np.frombuffer(raw, spec.dtype).reshape(spec.shape))
            # A new constant may change the calls that follow it, and so their places.
            if isinstance(key, str):
                known[key], answers = tensor, {}
            else:
                answers = {place: old for place, old in answers.items() if place[0] <= key[0]}
                answers[key] = tensor
        return replace(self.work, constants=known, answers=answers)


@dataclass(frozen=True, eq=False)
class Stage:
    """A graph whose results are the program's outputs, or else what `pause` needs."""

    graph: Graph
    run: Runner
    pause: Pause | None
    # For each result, whether nothing else can refer to its memory.
    unshared: Sequence[bool]


class StepTrace(Trace):
    """Gives the current step its answers in place of the values that they stand for."""

    start = 0
    answers: Mapping[Place, Tensor] = {}

    @override
    def call(self, request: Request, inputs: Inputs) -> Sequence[Tensor]:
        number, results = len(self.nodes) - self.start, super().call(request, inputs)
        return [self.answers.get((number, i), y) for i, y in enumerate(results)]

    def results_beside(self, places: Sequence[Place]) -> dict[Place, Value]:
        """The other results of the current step's calls that give the values at `places`."""
        last = places[-1][0]
        return {
            (number, i): value
            for number in sorted({number for number, _ in places if number <= last})
            for i, value in enumerate(self.nodes[self.start + number].outputs)
            if (number, i) not in places
        }

    def reuse(self, given: Mapping[str | Place, Value], answered: Collection[Place]) -> list[Value]:
        """Drop the first step's calls that an earlier stage has made. Gives the graph's inputs."""
        made = {number: self.nodes[number] for number, _ in answered}
        self.nodes[:] = [node for number, node in enumerate(self.nodes) if number not in made]
        return [
            made[key[0]].outputs[key[1]] if isinstance(key, tuple) and key[0] in made else value
            for key, value in given.items()
        ]

    def graph(self, inputs: Sequence[Value], results: Sequence[Value]) -> Graph:
        return Graph(inputs, live_nodes(self.nodes, results), results)

    def check_wait(self, awaited: Sequence[Value], inputs: Sequence[Value]) -> None:
        """May refuse to pause for these values."""


def stage_of(graph: Graph, compiled: bool, pause: Pause | None = None) -> Stage:
    """Uncompiled, it runs op by op."""
    if not compiled:
        return Stage(graph, Schedule(graph, graph.nodes).run, pause, [False] * len(graph.outputs))
    plan = Plan(graph)
    return Stage(graph, plan.run, pause, plan.unshared)


def build_stage(work: Work, improve: Callable[[Graph], Graph], compiled: bool) -> Stage:
    """As much of `work` as can be traced without data."""
    graph, pause = traced(work, improve, StepTrace())
    return stage_of(graph, compiled, pause)


def traced(
    work: Work, improve: Callable[[Graph], Graph], trace: StepTrace
) -> tuple[Graph, Pause | None]:
    inputs = [Value(spec) for spec in work.variables.values()]
    given = dict(zip(work.variables, inputs, strict=True))
    named = {name: trace.tensor_of(x) for name, x in given.items() if isinstance(name, str)}
    values, answered = {**work.constants, **named}, work.answers
    awaited: dict[str | Place, Value] = {}
    with trace.recording():
        for position, step in enumerate(work.steps):
            trace.start, trace.answers = len(trace.nodes), {} if position else work.answers
            try:
                step.apply(values)
            except DataNeeded as error:
                if not (awaited := _awaited(error.symbol.value, step, values, trace)):
                    raise
                trace.check_wait([*awaited.values()], inputs)
                work = replace(work, steps=work.steps[position:], answers=trace.answers)
                break
    live = _live_names(work, values, awaited) if awaited else []
    # A step with answers must make the same calls again, so its constants stay just what they are.
    places = [key for key in awaited if isinstance(key, tuple)]
    pinned = work.steps[0].inputs if places else ()
    known = {}
    for name in live:
        # Shape arithmetic must stay readable in the next stage, optimized or not.
        storage = constant_storage(values[name])
        if storage is None or isinstance(storage, Table):
            continue
        if storage.spec.size <= constants.SMALL or name in pinned:
            known[name] = Tensor(storage, values[name].device)
    passed = [name for name in live if name not in known]
    results = [
        *awaited.values(),
        *(trace.value_of(values[name]) for name in (passed if awaited else work.outputs)),
    ]
    beside = trace.results_beside([*work.answers, *places]) if places else {}
    inputs = trace.reuse(given, answered)
    graph = improve(trace.graph(inputs, [*results, *beside.values()]))
    pause = None
    if awaited:
        # Folding decides which larger values are worth keeping as constants.
        heads, variables = graph.outputs[: len(awaited)], {}
        for key, value in zip([*passed, *beside], graph.outputs[len(awaited) :], strict=True):
            if value.is_constant and isinstance(key, str) and key not in pinned:
                known[key] = trace.tensor_of(value)
            else:
                variables[key] = value
        graph = Graph(graph.inputs, graph.nodes, [*heads, *variables.values()])
        specs = {name: value.spec for name, value in variables.items()}
        pause = Pause(
            {key: value.spec for key, value in awaited.items()},
            replace(work, variables=specs, constants=known),
        )
    return graph, pause


def _awaited(
    needed: Value, step: Step, values: Mapping[str, Tensor], trace: StepTrace
) -> dict[str | Place, Value]:
    """What to wait for, so that `step` can read `needed`: that value, or the inputs behind it."""
    nodes = trace.nodes[trace.start :]
    for number, node in enumerate(nodes):
        if needed in node.outputs and len(trace.answers) < _MAX_ANSWERS:
            return {(number, node.outputs.index(needed)): needed}
    sources = {needed, *(value for n in live_nodes(nodes, [needed]) for value in n.operands())}
    variable = [name for name in step.inputs if name and constant_storage(values[name]) is None]
    return {name: value for name in variable if (value := trace.value_of(values[name])) in sources}


def _live_names(work: Work, values: Mapping[str, Tensor], awaited: Container[object]) -> list[str]:
    used = dict.fromkeys([*(name for step in work.steps for name in step.inputs), *work.outputs])
    return [name for name in used if name and name in values and name not in awaited]
