"""A graph as a list of launches whose buffers are allocated, and arguments bound, once.

With free lengths there is one such recording for each set of numbers. A decoder never sees the
same twice, so a new recording borrows its kernel objects, and gets its own when it is run again.
"""

import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from typing_extensions import override

from kernelry.graph import CompiledGraph, Dim, Graph, Region, find_regions
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.mapping import with_padding
from kernelry_gpu.layout import INT32, Block, Shape, View
from kernelry_gpu.recorder import Recorder
from kernelry_gpu.regions import Policy
from kernelry_gpu.scratch import Scratch

_MOST_RECORDINGS = 8
Timings = list[tuple[str, float]]


class RecordedGraph(CompiledGraph[Block]):
    """Called with the handles of a graph's inputs. Its results are new blocks each time."""

    def __init__(
        self, graph: Graph, encoder: Encoder, scratch: Scratch, broken: set[Hashable]
    ) -> None:
        self._encoder, self._scratch, self._broken = encoder, scratch, broken
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._regions = [(x, _wanted_order(graph, x)) for x in find_regions(graph, Policy())]
        lengths: list[Any] = [x.shape for x in graph.inputs]
        lengths += [(node.output.shape, *node.attrs.values()) for node in graph.nodes]
        self._dims = [*dict.fromkeys(_dims_in((*lengths,)))]
        self._numbers = Dim.evaluator(self._dims)
        self._recordings: dict[Shape, Recording] = {}

    @override
    def __call__(self, *handles: Block) -> tuple[Block, ...]:
        return self._recording().run(handles, None)

    @override
    def timed(self, *handles: Block) -> tuple[tuple[Block, ...], Timings]:
        timings: Timings = []
        return self._recording().run(handles, timings), timings

    def _recording(self) -> "Recording":
        self._encoder.runtime.require_usable()
        recording = self._recordings.pop(numbers := self._numbers(), None)
        is_regular = recording is not None or not numbers
        self._recordings[numbers] = recording = recording or self._recorded(numbers)
        if len(self._recordings) > _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        if is_regular:
            recording.bind_once()
        return recording

    def _recorded(self, numbers: Shape) -> "Recording":
        known = dict(zip(self._dims, numbers, strict=True))

        def numbered(x: Any) -> Any:
            return (*map(numbered, x),) if type(x) is tuple else known[x] if type(x) is Dim else x

        recorder = Recorder(self._encoder, numbered, self._broken)
        inputs = [*map(recorder.operand, self._inputs)]
        for x in inputs:
            x.view = recorder.empty(x.shape, x.dtype)
        makers = {}
        for region, order in self._regions:
            recorder.add(region, order)
            makers[region.result] = recorder.name
        outputs = []
        for y in self._outputs:
            recorder.name = makers.get(y, "Reshape")
            outputs.append(recorder.stored(y))
        return Recording(self._encoder, recorder, [x.view for x in inputs], outputs, self._scratch)


def _dims_in(given: Any) -> Iterator[Dim]:
    if type(given) is Dim:
        yield given
    elif type(given) is tuple:
        for item in given:
            yield from _dims_in(item)


def _wanted_order(graph: Graph, region: Region) -> Shape | None:
    reader = graph.sole_consumer(region.result)
    return reader.attrs["perm"] if reader and reader.op == "Transpose" else None


class Recording:
    def __init__(
        self,
        encoder: Encoder,
        recorder: Recorder,
        inputs: list[View],
        outputs: list[View],
        scratch: Scratch,
    ) -> None:
        self._encoder, self._runtime = encoder, encoder.runtime
        self._launches, self._inputs, self._outputs = recorder.launches, inputs, outputs
        self._faults, self._complaints = recorder.faults, recorder.complaints
        self._may_hold_a_fault = False
        self._external = {x.block for x in (*inputs, *outputs) if x.block.buffer is None}
        self._slots = scratch.assign([x.arguments for x in self._launches], self._external)
        self._kernels: list[Any] | None = None
        # For each block that changes from call to call: who takes it, and the buffer they have.
        self._takers: dict[Block, list[tuple[Any, int]]] = {x: [] for x in self._external}
        self._bound: dict[Block, Callable[[], Any]] = {}

    def bind_once(self) -> None:
        if self._kernels is not None:
            return
        kernels = [launch.program.new_kernel() for launch in self._launches]
        for kernel, launch in zip(kernels, self._launches, strict=True):
            fixed = []
            for index, x in enumerate(launch.arguments):
                if type(x) is Block and x in self._external:
                    self._takers[x].append((kernel, index))
                else:
                    fixed.append((index, x))
            self._runtime.bind(kernel, fixed)
        self._kernels = kernels

    def run(self, handles: tuple[Block, ...], timings: Timings | None) -> tuple[Block, ...]:
        runtime, actual = self._runtime, self._blocks_for(handles)
        if self._kernels is not None:
            self._rebind(actual)
        if self._faults and self._may_hold_a_fault:
            runtime.write(self._faults, np.zeros(4, INT32))
        self._may_hold_a_fault = True  # until it is checked, which Ctrl-C may prevent
        if timings is not None:
            runtime.finish()
        for i, launch in enumerate(self._launches):
            start = time.perf_counter()
            if self._kernels is None:
                given = (actual.get(x, x) if type(x) is Block else x for x in launch.arguments)
                runtime.bind(kernel := launch.program.shared_kernel, enumerate(given))
            else:
                kernel = self._kernels[i]
            runtime.enqueue(kernel, launch.items, launch.group, launch.work)
            if timings is not None:
                runtime.finish()
                timings.append((launch.name, time.perf_counter() - start))
        runtime.flush()
        if self._faults:
            self._check_indices(self._faults)
        return tuple([actual.get(y.block, y.block) for y in self._outputs])

    def _blocks_for(self, handles: tuple[Block, ...]) -> dict[Block, Block]:
        actual: dict[Block, Block] = {}
        for x, handle in zip(self._inputs, handles, strict=True):
            # An input that was made under other flags may be packed differently.
            if handle.padding != x.block.padding:
                given = View.of(handle, x.shape, x.dtype)
                handle = with_padding(self._encoder, given, x.block.padding).block
            actual[x.block] = handle
        for y in self._outputs:
            if y.block.buffer is None and y.block not in actual:
                actual[y.block] = self._runtime.allocate(y.shape, y.dtype, y.block.padding)
        return actual

    def _rebind(self, actual: dict[Block, Block]) -> None:
        for block, given in actual.items():
            if block not in self._bound or self._bound[block]() is not given.buffer:
                self._bound.pop(block, None)
                for kernel, index in self._takers[block]:
                    self._runtime.bind(kernel, [(index, given)])
                self._bound[block] = weakref.ref(given.buffer)

    def _check_indices(self, faults: Block) -> None:
        """A kernel cannot raise, so the host waits for them all."""
        found = self._runtime.download(faults, (4,), INT32)
        self._may_hold_a_fault = bool(found[0])
        if found[0]:
            dtype, complaint = self._complaints[found[0] - 1]
            raise complaint(int(found[2:].view(dtype)[0]))
