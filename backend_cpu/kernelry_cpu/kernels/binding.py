"""Connecting a program to its data, for a plan or for eager calls, on any runtime."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, Protocol

import numpy as np

import kernelry as kr
from kernelry.graph import Graph, Node, Value
from kernelry_cpu.kernels.program import Program
from kernelry_cpu.kernels.views import Buffer, View

Handles = tuple[Any, ...]
Upload = Callable[[Any], Any]
# The inputs that an eager call lays out once, and keeps with their tensor.
_WEIGHT_NAMES = ("b", "filter", "indices")
_MAX_EAGER_PROGRAMS = 512
# In floats of weights.
_WORTH_PACKING_MEANWHILE = 1 << 21


class Runtime(Protocol):
    """A loaded program. `addresses` are the `given` buffers', and `owners` keeps them valid."""

    given: list[Buffer]

    def address_of(self, handle: Any) -> int: ...

    def run(self, addresses: list[int], owners: object) -> Handles: ...

    def timed(
        self, addresses: list[int], owners: object
    ) -> tuple[Handles, list[tuple[str, float]]]: ...


class BoundProgram:
    """A loaded program with its constants in place: a function of its inputs' handles."""

    gives_new_arrays = True

    def __init__(self, runtime: Runtime, graph: Graph, backend: kr.Backend) -> None:
        self._runtime, self._backend = runtime, backend
        self._upload = upload = backend.upload
        # The program gives truth values as floats.
        self._truths = {i: y.shape for i, y in enumerate(graph.outputs) if y.dtype == kr.bool}
        positions = {value: i for i, value in enumerate(graph.inputs)}
        self._inputs: list[tuple[int, int]] = []
        self._constants = []
        self._addresses = [0] * len(runtime.given)
        for slot, buffer in _largest_first(runtime.given):
            if buffer.value in positions:
                self._inputs.append((slot, positions[buffer.value]))
                continue
            literal = buffer.literal
            handle = _handle(buffer, buffer.value, upload) if literal is None else upload(literal)
            self._constants.append(handle)
            self._addresses[slot] = runtime.address_of(handle)

    def __call__(self, *inputs: Any) -> Handles:
        results = self._runtime.run(*self._bind(self._converted(inputs)))
        return self._results(results) if self._truths else results

    def timed(self, *inputs: Any) -> tuple[Handles, list[tuple[str, float]]]:
        results, seconds = self._runtime.timed(*self._bind(self._converted(inputs)))
        return self._results(results), seconds

    def _converted(self, inputs: Handles) -> list[Any]:
        """Indices are checked and converted on the host."""
        handles = []
        for slot, at in self._inputs:
            buffer, handle = self._runtime.given[slot], inputs[at]
            if buffer.layout:
                shape, dtype = buffer.value.spec
                array = self._backend.download(handle, shape, np.dtype(dtype))
                handle = self._upload(np.asarray(buffer.layout[1](array)))
            handles.append(handle)
        return handles

    def _results(self, handles: Handles) -> Handles:
        results = list(handles)
        for i, shape in self._truths.items():
            floats = self._backend.download(results[i], shape, np.dtype(np.float32))
            results[i] = self._upload(np.asarray(floats != 0))
        return tuple(results)

    def on_operands(self, operands: Sequence[Any]) -> Handles:
        given = self._runtime.given
        handles = [_handle(given[slot], operands[at], self._upload) for slot, at in self._inputs]
        return self._runtime.run(*self._bind(handles))

    def _bind(self, handles: list[Any]) -> tuple[list[int], object]:
        addresses = self._addresses.copy()
        for (slot, _), handle in zip(self._inputs, handles, strict=True):
            addresses[slot] = self._runtime.address_of(handle)
        return addresses, (self, handles)


def _largest_first(buffers: list[Buffer]) -> list[tuple[int, Buffer]]:
    """Each with its place. Packing takes temporaries, which later weights can then reuse."""
    return sorted(enumerate(buffers), key=lambda pair: -pair[1].size)


def _handle(buffer: Buffer, source: Any, upload: Upload) -> Any:
    """`source` is the constant Value, or the kernel's operand, that `buffer` stands for."""
    if buffer.layout is None:
        return source.data
    key, convert = buffer.layout

    def make() -> Any:
        array: Any = source.constant if isinstance(source, Value) else source.numpy()
        return upload(convert(array))

    return source.cached(key, make)


@contextmanager
def packing_meanwhile(program: Program, upload: Upload) -> Iterator[None]:
    """Pack the program's weights on another thread. Both NumPy and LLVM release the GIL."""
    used = {x.buffer: None for step in program.steps for x in step.arguments if isinstance(x, View)}
    weights = [buffer for buffer in used if buffer.layout and buffer.value.is_constant]
    done = threading.Event()

    def pack() -> None:
        # Whatever is left, or fails, is for BoundProgram to do or to report.
        with suppress(Exception):
            for _, buffer in _largest_first(weights):
                if not done.is_set():
                    _handle(buffer, buffer.value, upload)

    thread = threading.Thread(target=copy_context().run, args=[pack], name="kernelry-packing")
    with suppress(RuntimeError):
        if sum(buffer.size for buffer in weights) >= _WORTH_PACKING_MEANWHILE:
            thread.start()
    try:
        yield
    finally:
        # Never joined: it may be waiting for a lock that the caller holds.
        done.set()


class EagerPrograms:
    """Runs single kernel calls as programs of one node, which it keeps."""

    def __init__(self, build: Callable[[Graph, list[Value]], BoundProgram]) -> None:
        self._build = build
        self._programs: dict[Hashable, BoundProgram] = {}

    def run(self, call: kr.Call, settings: Hashable) -> Any:
        """`settings` is whatever else `build` depends on."""
        operands, shapes, weights = [], [], []
        for name, given in call.inputs.items():
            for operand in given if type(given) is tuple else (given,):
                operands.append(operand)
                shapes.append(operand.shape)
            if name in _WEIGHT_NAMES and not given.is_temporary:
                weights.append(name)
        # repr tells 0.0 from -0.0, and finds NaN equal to itself.
        key = (settings, call.name, repr(call.attrs), *call.inputs, *weights, *shapes)
        program = self._programs.get(key)
        if program is None:
            if len(self._programs) >= _MAX_EAGER_PROGRAMS:
                self._programs.clear()
            program = self._programs[key] = self._build(*_graph_of(call, weights))
        return program.on_operands(operands)[0]


def _graph_of(call: kr.Call, weights: list[str]) -> tuple[Graph, list[Value]]:
    """The call as a graph of one node, and the values of its inputs named in `weights`."""

    def value(operand: Any) -> Value:
        return Value(call.outputs[0]._replace(shape=operand.shape, dtype=operand.dtype))

    inputs: dict[str, Any] = {
        name: tuple(map(value, given)) if type(given) is tuple else value(given)
        for name, given in call.inputs.items()
    }
    node = Node(call.name, inputs, dict(call.attrs), tuple(map(Value, call.outputs)))
    return Graph(list(node.operands()), [node], node.outputs), [inputs[name] for name in weights]
