"""A graph as a list of launches whose buffers are allocated, and arguments bound, once."""

import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

from typing_extensions import override

from kernelry.graph import CompiledGraph, Graph
from kernelry_gpu.encoder import Encoder, Operand, Rearrangement
from kernelry_gpu.kernels import encode
from kernelry_gpu.kernels.mapping import with_padding
from kernelry_gpu.layout import Array, Block, DType, Shape, View
from kernelry_gpu.regions import tasks_of

if TYPE_CHECKING:
    from kernelry_gpu.programs import Program
    from kernelry_gpu.runtime import Runtime


@dataclass(slots=True)
class Launch:
    kernel: Any
    items: int
    group: int
    work: int
    arguments: tuple[Any, ...]


@dataclass(eq=False)
class Slot:
    size: int
    buffer: Any


class Scratch:
    """Buffers for intermediate results. Plans never overlap in the queue, so all share them."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._slots = WeakValueDictionary[tuple[int, int], Slot]()

    def size_for(self, nbytes: int) -> int:
        """Powers of two, so that plans for different shapes ask for the same sizes."""
        return min(1 << max(nbytes - 1, 0).bit_length(), self._runtime.limits.largest_buffer)

    def slot(self, size: int, ordinal: int) -> Slot:
        slot = self._slots.get((size, ordinal))
        if slot is None:
            slot = self._slots[size, ordinal] = Slot(size, self._runtime.new_buffer(size))
        return slot


class Recorder(Encoder):
    """Notes launches on blocks that have no buffers yet. Work on constants is done at once."""

    def __init__(self, immediate: Encoder) -> None:
        super().__init__(immediate.runtime, immediate.tuning)
        self._immediate = immediate
        self.blocks: dict[Any, Block] = {}
        self.launches: list[Launch] = []

    @override
    def read(self, operand: Operand) -> Array:
        array: Array = operand.constant
        return array

    @override
    def rearranged(self, operand: Operand, key: Hashable, make: Rearrangement) -> Block:
        if not operand.is_constant:
            return make(self, self.view(operand)).block

        def from_host() -> Block:
            # Not operand.data, which would keep a second copy of every weight on the device.
            plain = self.runtime.upload(operand.constant, 0)
            return make(self._immediate, View.of(plain, operand.shape, operand.dtype)).block

        block: Block = operand.cached(key, from_host)
        return block

    @override
    def _block_of(self, operand: Operand) -> Block:
        return super()._block_of(operand) if operand.is_constant else self.blocks[operand]

    @override
    def _new_block(self, shape: Shape, dtype: DType, padding: int) -> Block:
        return self.runtime.block(shape, dtype, padding)

    @override
    def _submit(
        self, program: "Program", items: int, group: int, work: int, arguments: tuple[Any, ...]
    ) -> None:
        self.launches.append(Launch(program.new_kernel(), items, group, work, arguments))


class RecordedGraph(CompiledGraph[Block]):
    """Called with the handles of a graph's inputs. Its results are new blocks each time."""

    def __init__(self, graph: Graph, encoder: Encoder, scratch: Scratch) -> None:
        self._encoder, self._runtime = encoder, encoder.runtime
        recorder = Recorder(encoder)
        # Without `free_lengths`, a backend sees only numbers.
        self._inputs = [recorder.empty(cast(Shape, x.shape), x.dtype) for x in graph.inputs]
        recorder.blocks.update(zip(graph.inputs, (x.block for x in self._inputs), strict=True))
        self._steps: list[tuple[str, list[Launch]]] = []
        for task in tasks_of(graph):
            first = len(recorder.launches)
            recorder.blocks[task.output] = encode(recorder, task).block
            self._steps.append((task.name, recorder.launches[first:]))
        self._outputs = [recorder.view(value) for value in graph.outputs]
        external = {x.block for x in (*self._inputs, *self._outputs) if x.block.buffer is None}
        self._slots = _assign_slots(recorder.launches, external, scratch)
        # The arguments that change from call to call.
        self._late: list[tuple[Any, int, Block]] = []
        for launch in recorder.launches:
            for index, argument in enumerate(launch.arguments):
                if type(argument) is Block and argument in external:
                    self._late.append((launch.kernel, index, argument))
                else:
                    self._runtime.bind(launch.kernel, [(index, argument)])

    @override
    def __call__(self, *handles: Block) -> tuple[Block, ...]:
        results, _alive = self._bind(handles)
        for _, launches in self._steps:
            self._enqueue(launches)
        self._runtime.flush()
        return results

    @override
    def timed(self, *handles: Block) -> tuple[tuple[Block, ...], list[tuple[str, float]]]:
        results, _alive = self._bind(handles)
        self._runtime.finish()
        timings = []
        for name, launches in self._steps:
            start = time.perf_counter()
            self._enqueue(launches)
            self._runtime.finish()
            timings.append((name, time.perf_counter() - start))
        return results, timings

    def _bind(self, handles: tuple[Block, ...]) -> tuple[tuple[Block, ...], object]:
        """This call's results, and all the blocks that must live until its launches are queued."""
        self._runtime.require_usable()
        actual: dict[Block, Block] = {}
        for x, handle in zip(self._inputs, handles, strict=True):
            # An input that was made under other flags may be packed differently.
            given = View.of(handle, x.shape, x.dtype)
            actual[x.block] = with_padding(self._encoder, given, x.block.padding).block
        for y in self._outputs:
            if y.block.buffer is None and y.block not in actual:
                actual[y.block] = self._runtime.allocate(y.shape, y.dtype, y.block.padding)
        for kernel, index, block in self._late:
            self._runtime.bind(kernel, [(index, actual[block])])
        return tuple(actual.get(y.block, y.block) for y in self._outputs), actual

    def _enqueue(self, launches: list[Launch]) -> None:
        for launch in launches:
            self._runtime.enqueue(launch.kernel, launch.items, launch.group, launch.work)


def _assign_slots(launches: list[Launch], external: set[Block], scratch: Scratch) -> list[Slot]:
    """Give each intermediate block a buffer, which passes on after the block's last launch."""
    uses = [
        dict.fromkeys(
            x
            for x in launch.arguments
            if type(x) is Block and x.buffer is None and x not in external
        )
        for launch in launches
    ]
    remaining = Counter(block for blocks in uses for block in blocks)
    slots: list[Slot] = []
    free: list[Slot] = []
    held: dict[Block, Slot] = {}
    for blocks in uses:
        for block in (block for block in blocks if block not in held):
            size = scratch.size_for(block.stored_bytes)
            # Of the smallest that fit, the one freed last, which may still be in a cache.
            # A small block that lives long would keep a far larger slot from the next large one.
            fitting = [slot for slot in reversed(free) if size <= slot.size <= 4 * size]
            if fitting:
                held[block] = min(fitting, key=lambda slot: slot.size)
                free.remove(held[block])
            else:
                held[block] = scratch.slot(size, sum(slot.size == size for slot in slots))
                slots.append(held[block])
            block.buffer = held[block].buffer
        remaining.subtract(list(blocks))
        free += [held.pop(block) for block in blocks if not remaining[block]]
    return slots
