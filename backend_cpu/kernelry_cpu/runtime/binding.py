"""Connecting a loaded program to its data, on any runtime."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from typing_extensions import override

import kernelry as kr
from kernelry.graph import Graph, Value
from kernelry_cpu.impl.movement import check_indices
from kernelry_cpu.program.lengths import hint
from kernelry_cpu.program.program import REPORT_COLUMNS, Program
from kernelry_cpu.program.views import Buffer, View

Handles = tuple[Any, ...]
Upload = Callable[[Any], Any]


class Runtime(Protocol):
    """A loaded program. `addresses` are the `given` buffers', and `owners` keeps them valid."""

    given: list[Buffer]

    def address_of(self, handle: Any) -> int: ...

    def run(self, addresses: list[int], owners: object) -> Handles: ...

    def timed(
        self, addresses: list[int], owners: object
    ) -> tuple[Handles, list[tuple[str, float]]]: ...


class Compiling:
    """What the backends that run programs say of themselves."""

    fixes_first_lengths = True

    @override
    def __init_subclass__(cls) -> None:
        # A user's subclass may have been written for numbers, and must ask for Dims itself.
        cls.free_lengths = vars(cls).get("free_lengths", Compiling in cls.__bases__)  # type: ignore[attr-defined]


class BoundProgram(kr.CompiledGraph):
    """A loaded program with its constants in place: a function of its inputs' handles."""

    gives_new_arrays = True

    def __init__(
        self, runtime: Runtime, program: Program, graph: Graph, backend: kr.Backend
    ) -> None:
        self._runtime, self._backend, self._checks = runtime, backend, program.checks
        self._report = program.results[-1] if program.reports else None
        self._failure_row = program.failure_row
        self._graph = None if program.failure_row is None else graph
        positions, upload = {value: i for i, value in enumerate(graph.inputs)}, backend.upload
        self._donated = [(place, positions[x]) for place, x in sorted(program.donated.items())]
        # For each buffer that is an input: its place among the given, and among the inputs.
        self._inputs: list[tuple[int, int]] = []
        self._constants = []
        self._addresses = [0] * len(runtime.given)
        for slot, buffer in largest_first(runtime.given):
            if buffer.value in positions:
                self._inputs.append((slot, positions[buffer.value]))
                continue
            literal = buffer.literal
            handle = handle_of(buffer, buffer.value, upload) if literal is None else upload(literal)
            self._constants.append(handle)
            self._addresses[slot] = runtime.address_of(handle)

    @override
    def __call__(self, *inputs: Any) -> Handles:
        results = self._runtime.run(*self._bind([inputs[at] for _, at in self._inputs]))
        return self._checked(results, inputs)

    @override
    def timed(self, *inputs: Any) -> tuple[Handles, list[tuple[str, float]]]:
        results, seconds = self._runtime.timed(*self._bind([inputs[at] for _, at in self._inputs]))
        return self._checked(results, inputs), seconds

    def on_operands(self, operands: Sequence[Any]) -> Handles:
        """For an eager call, whose operands keep their packed copies."""
        given, upload = self._runtime.given, self._backend.upload
        handles = [handle_of(given[slot], operands[at], upload) for slot, at in self._inputs]
        results = self._runtime.run(*self._bind(handles))
        return self._checked(results, [x.data for x in operands] if self._donated else operands)

    def _bind(self, handles: list[Any]) -> tuple[list[int], object]:
        addresses, address_of = self._addresses.copy(), self._runtime.address_of
        for (slot, _), handle in zip(self._inputs, handles, strict=True):
            addresses[slot] = address_of(handle)
        return addresses, (self, handles)

    def _checked(self, results: Handles, inputs: Sequence[Any]) -> Handles:
        """The outputs, unless the program reports a failure, or an index that was out of range."""
        if self._report is not None:
            self._check(results[-1], self._report, inputs)
            results = results[:-1]
        if not self._donated:
            return results
        merged = [*results]
        for place, at in self._donated:
            merged.insert(place, inputs[at])
        return tuple(merged)

    def _check(self, handle: Any, view: View, inputs: Sequence[Any]) -> None:
        report = self._backend.download(handle, (int(view.shape[0]), REPORT_COLUMNS), view.dtype)
        if any(report[:, 0].tolist()):
            if self._failure_row is not None and report[self._failure_row, 0]:
                self._raise_from_kernel(inputs)
            for op, shape, axis, dtype, rows in self._checks:
                if report[rows, 0].any():
                    check_indices(report[rows, 1:].astype(dtype), tuple(map(int, shape)), axis, op)

    def _raise_from_kernel(self, inputs: Sequence[Any]) -> None:
        """An exception cannot pass through generated code, so Python makes the calls again."""
        assert self._graph is not None
        self._graph(*inputs)
        raise kr.BackendError(
            "A NumbaKernel raised an exception in a plan, but not when it was called again. "
            "Make it depend on its arguments alone."
        )


def largest_first(buffers: list[Buffer]) -> list[tuple[int, Buffer]]:
    """Each with its place. Packing takes temporaries, which later weights can then reuse."""
    return sorted(enumerate(buffers), key=lambda pair: -hint(pair[1].nbytes))


def handle_of(buffer: Buffer, source: Any, upload: Upload) -> Any:
    """`source` is the constant Value, or the kernel's operand, that `buffer` stands for."""
    if buffer.layout is None:
        return source.data
    key, convert = buffer.layout

    def make() -> Any:
        array: Any = source.constant if isinstance(source, Value) else source.numpy()
        return upload(convert(array))

    return source.cached(key, make)
