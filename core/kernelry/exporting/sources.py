"""A model or a traced function as an export sees it: inputs, free lengths, and a graph for any."""

import numbers
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kernelry.engine.data import dtypes
from kernelry.engine.data.dims import Length, Symbols
from kernelry.engine.data.spec import Spec
from kernelry.engine.errors import ArgumentError, ModelError, TraceError, choices
from kernelry.exporting.blame import blamed
from kernelry.exporting.compilable import NeedsPython
from kernelry.exporting.request import Port
from kernelry.exporting.variants import Kind
from kernelry.formats.program import Program, TensorInfo, first_random
from kernelry.formats.purpose import Purpose, tracing_for
from kernelry.graph.ir import Graph, Value
from kernelry.graph.nested.functions import names_of
from kernelry.graph.optimizer import MODEL_PIPELINE, optimize
from kernelry.graph.plans.free_plan import optimized
from kernelry.graph.trees import Tree
from kernelry.model.model import Model, output_names
from kernelry.model.stages import Break, StageTrace

_ONLY_TENSORS = "Only tensors of numbers can be an export's inputs and outputs."


class ModelSource:
    def __init__(self, model: Model, shapes: Any, outputs: Sequence[str] | None) -> None:
        self._model, program = model, model._live_program()
        given = [x.name for x in program.outputs] if outputs is None else output_names(outputs)
        self.outputs = [*dict.fromkeys(given)]
        if not self.outputs:
            raise ModelError("outputs is empty. Name at least one value.")
        self._program, self._values = program, program.values_of(self.outputs)
        for info in (*program.inputs, *(x for x in program.outputs if x.name in self._values)):
            if info.kind != "tensor":
                raise ModelError(f"it has {info}. {_ONLY_TENSORS}")
        shapes = _by_name(shapes, [x.name for x in program.inputs], program.input_aliases)
        self.lengths: dict[str, Kind] = {}
        self.inputs = _ports(program, shapes, self.lengths)
        for name in sorted(program.decoders.keys() & self._values):
            raise ModelError(
                f"its output {name!r} holds strings or dicts. {_ONLY_TENSORS} Name others with "
                "outputs=, or convert the model with integer labels and no ZipMap."
            )
        if drawing := first_random(program.steps_for(self._values)):
            raise ModelError(
                f"{drawing.label} draws random numbers, which an export would repeat on every "
                "run. Make its noise an input of the model."
            )

    def _specs(self, lengths: Sequence[Length]) -> dict[str, Spec]:
        known: dict[Any, Length] = dict(zip(self.lengths, lengths, strict=True))
        return {
            name: Spec(tuple(known.get(n, n) for n in shape), dtype)  # type: ignore[arg-type]
            for name, dtype, shape in self.inputs
        }

    def graph(self, symbols: Symbols, lengths: Sequence[Length]) -> Graph:
        def traced(purpose: Purpose) -> Graph:
            trace = StageTrace(symbols, False, _refuse_break)
            inputs = {name: Value(spec) for name, spec in self._specs(lengths).items()}
            with tracing_for(purpose):
                graph = trace.last_graph(self._program, inputs, self._values)
            if trace.layout is not None:
                raise NeedsPython(f"it gives a sequence or an optional. {_ONLY_TENSORS}")
            return graph

        graph = None
        # What a loop or a branch gives may be a constant after all.
        with suppress(NeedsPython, TraceError):
            graph = traced(Purpose.JIT)
        passes = [*(MODEL_PIPELINE if self._model._optimize else ()), *self._model._passes]
        graph = graph or traced(Purpose.UNROLLED)
        return optimized(graph, symbols, partial(optimize, passes=passes))

    def refusal(self, error: NeedsPython, lengths: Sequence[int]) -> ModelError:
        found = blamed(self._program, self._specs(lengths), self._values, error.ops)
        return ModelError(found or str(error))


def _refuse_break(graph: Graph, end: Break) -> Any:
    raise NeedsPython(f"{end.label} takes a shape from the inputs' values, which needs Python.")


def _by_name(given: Any, names: Sequence[str], aliases: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ModelError(f"input_shapes is {given!r}. Pass a dict of shapes by the inputs' names.")
    shapes = {aliases.get(name, name): shape for name, shape in given.items()}
    for name, shape in shapes.items():
        if name not in names:
            raise ModelError(f"input_shapes: there is no input {name!r}. {choices(name, names)}")
        listed = isinstance(shape, list | tuple) or getattr(shape, "ndim", 0) == 1
        if not listed or not all(
            n is None or (isinstance(n, numbers.Integral) and 0 <= int(n) < 2**31) for n in shape
        ):
            raise ModelError(
                f"input_shapes: {shape!r} is no shape for {name!r}. Use whole numbers, and None "
                "for a length that stays free."
            )
    return {name: [n if n is None else int(n) for n in shape] for name, shape in shapes.items()}


def _shape(info: TensorInfo, given: list[int | None] | None) -> Sequence[int | None]:
    if info.shape is None and given is None:
        raise ModelError(
            f"the input {info} has no known rank. Pass, for example, "
            f"input_shapes={{{info.name!r}: (1, None, None, 3)}}."
        )
    if info.shape is None or given is None:
        return given or info.shape or ()
    pairs = [*zip(info.shape, given, strict=False)]
    if len(given) != len(info.shape) or any(None not in (a, b) and a != b for a, b in pairs):
        raise ModelError(f"input_shapes: {tuple(given)} does not fit the input {info}.")
    return [b if a is None else a for a, b in pairs]


def _ports(program: Program, shapes: dict[str, Any], lengths: dict[str, Kind]) -> list[Port]:
    """Axes of one name are one length, and to give it for one input gives it for the others."""
    axes: dict[str, list[tuple[str, int | None]]] = {}
    for info in program.inputs:
        names, axes[info.name] = [*program.axis_names.get(info.name, ())], []
        for axis, n in enumerate(_shape(info, shapes.get(info.name))):
            # Some exporters call every free axis "?" or "None".
            own = names[axis] if names and names.count(names[axis]) == 1 else ""
            is_name = own not in ("None", "unk", "unknown") and re.search("[A-Za-z]", own)
            axes[info.name].append((own if is_name else f"{info.name}.shape[{axis}]", n))
    given = {name: n for each in axes.values() for name, n in each if n is not None}
    ports = []
    for info in program.inputs:
        shape = [given.get(name, name) if n is None else n for name, n in axes[info.name]]
        for axis, free in enumerate(shape):
            if isinstance(free, str):
                is_image = sum(isinstance(each, str) for each in shape[1:]) > 1
                other: Kind = "side" if is_image else "sequence"
                lengths.setdefault(free, "batch" if axis == 0 and len(shape) > 1 else other)
        ports.append(Port(info.name, info.dtype or dtypes.float32, (*shape,)))
    return ports


class GraphSource:
    def __init__(self, graph: Graph, shapes: Any, outputs: Sequence[str] | None) -> None:
        if outputs is not None:
            raise ArgumentError("export: outputs is for models. Trace a function that gives them.")
        self._graph = graph
        self.lengths: dict[str, Kind] = {}
        self.outputs = _names(graph._trees[1], "output")
        self.inputs = [
            Port(name, x.dtype, (*map(int, x.shape),))
            for name, x in zip(_names(graph._trees[0], "input"), graph.inputs, strict=True)
        ]
        shapes = _by_name(shapes, [port.name for port in self.inputs], {})
        for name, dtype, shape in self.inputs:
            _shape(TensorInfo(name, shape, dtype), shapes.get(name))  # type: ignore[arg-type]

    def graph(self, symbols: Symbols, lengths: Sequence[Length]) -> Graph:
        return optimize(self._graph)

    def refusal(self, error: NeedsPython, lengths: Sequence[int]) -> ModelError:
        return ModelError(f"{error} Trace a function that stops short of that.")


def _names(tree: Tree, stem: str) -> list[str]:
    """The keys of dicts where each tensor has its own, and else `input0`, `input1` and so on."""
    keys = [re.search(r"\['([^'\\]+)'\]$", path) for path in names_of(tree)]
    names = [key[1] if key else f"{stem}{i}" for i, key in enumerate(keys)]
    return names if len({*names}) == len(names) else [f"{stem}{i}" for i in range(len(names))]
