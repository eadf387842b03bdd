"""Tracing a program into graphs: one, or more where a step reads data that the inputs decide."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from kernelry.engine.conversion import borrow
from kernelry.engine.dispatch import as_tuple
from kernelry.engine.errors import KernelryError, ModelError
from kernelry.engine.spec import Spec
from kernelry.engine.tensor import Tensor
from kernelry.formats.program import Step
from kernelry.graph import constants
from kernelry.graph.ir import Graph, Schedule, Value
from kernelry.graph.plan import Plan
from kernelry.graph.rewriting import live_nodes
from kernelry.graph.tracing import DataNeeded, Trace, constant_storage

Runner: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]


@dataclass(frozen=True, eq=False)
class Work:
    """What remains to be done. `variables` are passed in order when it runs."""

    steps: Sequence[Step]
    outputs: Sequence[str]
    variables: Mapping[str, Spec]
    constants: Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Pause:
    """Work that waits for data. A stage's results are the `awaited` values, then the variables."""

    awaited: Mapping[str, Spec]
    work: Work

    def resume(self, data: Sequence[bytes]) -> Work:
        pairs = zip(self.awaited.items(), data, strict=True)
        known = {
            name: borrow("run", np.frombuffer(raw, spec.dtype).reshape(spec.shape))
            for (name, spec), raw in pairs
        }
        return replace(self.work, constants={**self.work.constants, **known})


@dataclass(frozen=True, eq=False)
class Stage:
    """A graph whose results are the program's outputs, or else what `pause` needs."""

    graph: Graph
    run: Runner
    pause: Pause | None


def build_stage(work: Work, improve: Callable[[Graph], Graph], compiled: bool) -> Stage:
    """As much of `work` as can be traced without data. Uncompiled, it runs op by op."""
    trace, inputs = Trace(), [Value(spec) for spec in work.variables.values()]
    values = {
        **work.constants,
        **dict(zip(work.variables, map(trace.tensor_of, inputs), strict=True)),
    }
    awaited: list[str] = []
    with trace.recording():
        for position, step in enumerate(work.steps):
            if awaited := _apply(step, values, trace):
                work = replace(work, steps=work.steps[position:])
                break
    live = _live_names(work, values, awaited) if awaited else []
    # Shape arithmetic must stay readable in the next stage, optimized or not.
    known = {name: small for name in live if (small := _small_constant(values[name])) is not None}
    passed = [name for name in live if name not in known]
    results = [
        trace.value_of(values[n]) for n in ([*awaited, *passed] if awaited else work.outputs)
    ]
    graph = improve(Graph(inputs, live_nodes(trace.nodes, results), results))
    pause = None
    if awaited:
        # Folding decides which larger values are worth keeping as constants.
        heads, variables = graph.outputs[: len(awaited)], {}
        for name, value in zip(passed, graph.outputs[len(awaited) :], strict=True):
            if value.is_constant:
                known[name] = trace.tensor_of(value)
            else:
                variables[name] = value
        graph = Graph(graph.inputs, graph.nodes, [*heads, *variables.values()])
        specs = {name: value.spec for name, value in variables.items()}
        pause = Pause(
            {name: value.spec for name, value in zip(awaited, heads, strict=True)},
            replace(work, variables=specs, constants=known),
        )
    return Stage(graph, Plan(graph) if compiled else Schedule(graph, graph.nodes).run, pause)


def _apply(step: Step, values: dict[str, Tensor], trace: Trace) -> list[str]:
    """Add the step's results to `values`, or else name the inputs whose data it needs first."""
    recorded = len(trace.nodes)
    try:
        results = as_tuple(step.function(*(values[n] if n else None for n in step.inputs)))
    except DataNeeded as error:
        nodes = live_nodes(trace.nodes[recorded:], [error.symbol.value])
        sources = {error.symbol.value, *(value for node in nodes for value in node.operands())}
        variable = [n for n in step.inputs if n and constant_storage(values[n]) is None]
        awaited = [n for n in dict.fromkeys(variable) if trace.value_of(values[n]) in sources]
        if not awaited:
            raise
        return awaited
    except KernelryError as error:
        raise type(error)(f"{step.label}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        shapes = ", ".join(str(values[name]._storage.spec) for name in step.inputs if name)
        raise ModelError(f"{step.label} is not valid for its inputs ({shapes}): {error}") from error
    values.update(zip(step.outputs, results, strict=False))
    return []


def _live_names(work: Work, values: Mapping[str, Tensor], awaited: Sequence[str]) -> list[str]:
    used = dict.fromkeys([*(name for step in work.steps for name in step.inputs), *work.outputs])
    return [name for name in used if name and name in values and name not in awaited]


def _small_constant(tensor: Tensor) -> Tensor | None:
    storage = constant_storage(tensor)
    if storage is None or storage.spec.size > constants.SMALL:
        return None
    return Tensor(storage, tensor.device)
