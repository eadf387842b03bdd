"""A loaded model."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import override

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError, TraceError
from kernelry.engine.execution.scope import changed, current_scope
from kernelry.engine.registry.backends import get_backend
from kernelry.formats.containers import TensorSequence, flat_names, flattened
from kernelry.formats.noise import KEYS, keys_of_run
from kernelry.formats.program import Container, Program, TensorInfo, first_random
from kernelry.formats.purpose import Purpose, tracing_for
from kernelry.formats.run_errors import MODEL_FAULTS, as_model_error, is_foreign
from kernelry.graph.ir import Graph, Value
from kernelry.graph.optimizer import Pass, resolve_passes
from kernelry.graph.tracing import Trace, is_tracing
from kernelry.model.feeds import Signature
from kernelry.model.plans import Plans, Task
from kernelry.model.stages import Break

if TYPE_CHECKING:
    from kernelry.model.session import Session


class Model:
    """Made by `kr.load`. It is traced, optimized and compiled when it is first run.

    Any number of threads may run it at once.
    """

    def __init__(
        self,
        program: Program,
        *,
        optimize: bool | Sequence[str | Pass],
        backend: str | None,
        passes: Sequence[str | Pass] = (),
    ) -> None:
        listed = optimize if isinstance(optimize, list | tuple | set | Iterator) else ()
        listed = [optimize] if callable(optimize) else listed
        self._passes = [*resolve_passes("load", listed), *resolve_passes("load", passes)]
        self.inputs: list[TensorInfo] = list(program.inputs)
        self.outputs: list[TensorInfo] = list(program.outputs)
        self.metadata: dict[str, Any] = dict(program.metadata)
        self._plans: Plans | None = Plans(program, bool(optimize), self._passes)
        self._signature = Signature(program)
        self._output_names = tuple(info.name for info in program.outputs)
        self._decoders = program.decoders
        self._backend, self._optimize = backend, bool(optimize)
        self._is_random = first_random(program.steps) is not None
        self._runs = itertools.count()

    def run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """The outputs by name, as new NumPy arrays. `outputs` may name any value of the model.

        Strings come in an array of objects, and a ZipMap's result as a list of dicts.
        A sequence goes in and comes out as a list, and an empty optional as None.
        """
        wanted = self._output_names if outputs is None else output_names(outputs)
        # A trace would keep its inputs beyond this call.
        bound = self._signature.bind(inputs, copy=bool(current_scope().interceptors))
        return self._arrays(wanted, *self._evaluate(*bound, wanted))

    def _arrays(
        self, wanted: Sequence[str], results: list[Tensor], unshared: Sequence[bool]
    ) -> dict[str, Any]:
        try:
            arrays = dict(zip(wanted, map(_handed_over, results, unshared), strict=True))
        except MODEL_FAULTS as error:  # a constant result is only computed now
            if is_foreign(error):
                raise
            raise as_model_error(error) from error
        for name in self._decoders.keys() & arrays.keys() if self._decoders else ():
            arrays[name] = self._decoders[name](arrays[name])
        return arrays

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The output Tensor, or a tuple of several. Inputs go in order, by name, or in a dict.

        Strings and dicts are no Tensors, and come as they do from `run`. A sequence is a list of
        Tensors, and an empty optional is None.
        """
        required = self._signature.required
        if len(args) == 1 and isinstance(args[0], Mapping):
            feeds = dict(args[0])
        elif len(args) > len(required):
            raise ModelError(f"Got {len(args)} inputs. {self._signature}")
        else:
            feeds = dict(zip(required, args, strict=False))
        for name in feeds.keys() & kwargs.keys():
            raise ModelError(f"The input {name!r} is given twice. {self._signature}")
        bound = self._signature.bind(feeds | kwargs, copy=True)
        values, _ = self._evaluate(*bound, self._output_names)
        results: list[Any] = [_unwrapped(y) if isinstance(y, Container) else y for y in values]
        if self._decoders:
            results = [*map(self._decoded, self._output_names, results)]
        return results[0] if len(results) == 1 else tuple(results)

    def _decoded(self, name: str, result: Tensor) -> Any:
        if name not in self._decoders:
            return result
        if current_scope().interceptors:
            raise TraceError(
                f"The output {name!r} holds strings or dicts, which jit and grad cannot trace. "
                "Export the model with integer labels and no ZipMap, or call the graph of "
                "model.trace, which gives positions and a matrix in their place."
            )
        return self._decoders[name](result.numpy())

    def trace(self, inputs: Mapping[str, Any]) -> Graph:
        """The graph that runs for these inputs, which it takes in the order of `self.inputs`.

        Where the model takes a shape from its inputs' values, the graph holds for those alone.
        A model that draws random numbers takes one more input, last: two keys, as a tensor's rows.
        A sequence stands there as its tensors, one by one, and an empty optional is left out.
        """
        names, tensors = self._signature.bind(inputs, copy=False)
        if self._is_random:
            names, tensors = (*names, KEYS), [*tensors, keys_of_run(0)]
        with changed(backend=self._backend or get_backend()), tracing_for(Purpose.GRAPH):
            graphs = self._live_plans().graphs(*_flat(Task(names, self._output_names), tensors))
        return graphs[0][0] if len(graphs) == 1 else _joined(graphs)

    def save(
        self,
        folder: str | os.PathLike[str],
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        *,
        quantize: str | None = None,
    ) -> None:
        """Optimize the model and write it as a TF.js graph model, for inputs of fixed shapes.

        `input_shapes` must name each input that has free dimensions. `quantize` is "float16" or
        "uint8".
        """
        from kernelry.model.saving import save  # not paid for by `import kernelry`

        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise ModelError(f"save: folder is {folder!r}. Pass the path of a folder.")
        save(self._live_program(), Path(folder), input_shapes, quantize, self._passes)

    def session(self, state: Mapping[str, str] | None = None) -> "Session":
        """For runs that pass state on, such as a decoder's cache: `{input name: output name}`.

        None pairs each `past_key_values.*` with its `present.*`.
        """
        from kernelry.model.session import Session

        for info in (*self.inputs, *self.outputs):
            if info.kind != "tensor":
                raise ModelError(f"session: the model has {info}. Use model.run for it.")
        return Session(self, state)

    def _live_plans(self) -> Plans:
        if self._plans is None:
            raise ModelError("This model was disposed. Load it again.")
        return self._plans

    def _live_program(self) -> Program:
        return self._live_plans().program

    def _evaluate(
        self,
        names: tuple[str, ...],
        tensors: list[Tensor],
        wanted: tuple[str, ...],
        state: tuple[str, ...] | None = None,
    ) -> tuple[list[Tensor], Sequence[bool]]:
        """The results, and which of them share their memory with nothing."""
        if self._backend is not None and self._backend != get_backend():
            with changed(backend=self._backend):
                return self._evaluate(names, tensors, wanted, state)
        if self._is_random:
            names, tensors = (*names, KEYS), [*tensors, self._next_keys(wanted)]
        task = Task(names, wanted, not current_scope().interceptors, state)
        if self._signature.has_containers:
            task, tensors = _flat(task, tensors)
        try:
            if task.compiled:
                return self._live_plans().run(task, tensors)
            return self._transformed(task, tensors)
        except MODEL_FAULTS as error:
            if isinstance(error, ModelError) or is_foreign(error):
                raise
            raise as_model_error(error) from error

    def _transformed(
        self, task: Task, tensors: list[Tensor]
    ) -> tuple[list[Tensor], Sequence[bool]]:
        def run(purpose: Purpose) -> tuple[list[Tensor], Sequence[bool]]:
            with tracing_for(purpose):
                return self._live_plans().run(task._replace(purpose=purpose), tensors)

        has_gradient = any(x._is_differentiated() for x in tensors)
        # A transform forbids some reads. What a loop or a branch gives may be a constant after all.
        with suppress(TraceError):
            return run(Purpose.GRADIENT if has_gradient else Purpose.JIT)
        return run(Purpose.UNROLLED)

    def _next_keys(self, wanted: tuple[str, ...]) -> Tensor:
        if is_tracing() and (drawing := first_random(self._live_program().steps_for(wanted))):
            raise TraceError(
                f"jit: {drawing.label} draws random numbers, which every call would repeat. Call "
                "the model outside jit, or call the graph of model.trace, which takes keys."
            )
        return keys_of_run(next(self._runs))

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        from kernelry.model import pickling

        return pickling.reduce(self)

    def __copy__(self) -> "Model":
        """Weights never change, so a copy shares them."""
        model = Model(
            self._live_program(),
            optimize=self._optimize,
            backend=self._backend,
            passes=self._passes,
        )
        model.metadata = dict(self.metadata)
        return model

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        model = self.__copy__()
        model.metadata = deepcopy(self.metadata, memo)
        return model

    def _dispose(self) -> None:
        self._plans = None

    @override
    def __repr__(self) -> str:
        return (
            f"<Model of {', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))}>"
        )


def _flat(task: Task, values: list[Any]) -> tuple[Task, list[Tensor]]:
    tensors, layout = flattened(task.inputs, values)
    if layout is not None:
        task = task._replace(inputs=flat_names(task.inputs, layout), grouped=(task.inputs, layout))
    return task, tensors


def _unwrapped(result: Container) -> list[Tensor] | None:
    return [*result.items] if isinstance(result, TensorSequence) else None


def _handed_over(result: Tensor | Container, unshared: bool) -> Any:
    """An array, or a list of them, for the caller to keep and to write to."""
    if isinstance(result, Container):
        items = _unwrapped(result)
        return items and [_handed_over(y, False) for y in items]
    storage = result._storage
    if not (unshared or storage.only_on_device):
        return np.array(storage.peek())  # it may be a view of an input, a weight or another result
    array = storage.read() if unshared else storage.fetch()
    if isinstance(array.base, np.ndarray):
        array.base.setflags(write=True)
    array.setflags(write=True)
    return array


def output_names(outputs: Any) -> tuple[str, ...]:
    names = tuple(outputs) if isinstance(outputs, list | tuple | set) else (outputs,)
    if not all(isinstance(name, str) for name in names):
        raise ModelError(f"outputs is {outputs!r}. Pass a list of names.")
    return names


def _joined(graphs: Sequence[tuple[Graph, Break | None]]) -> Graph:
    trace = Trace()
    inputs = [Value(value.spec) for value in graphs[0][0].inputs]
    tensors = [trace.tensor_of(value) for value in inputs]
    with trace.recording():
        for graph, end in graphs:
            tensors = list(graph(*tensors))[len(end.read) if end else 0 :]
    return Graph(inputs, trace.nodes, [trace.value_of(tensor) for tensor in tensors])
