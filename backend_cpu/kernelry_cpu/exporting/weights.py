"""An export's weights.bin, and the steps that expand what it does not hold ready to use.

    made on loading     | stamp | ready to use | only read on loading |
                        0       64             `kept`

The file is all from 0 on. Buffers with the same bytes share one place in it.
"""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import kernelry as kr
from kernelry.graph import Graph, Value
from kernelry_cpu.exporting.layouts import layout_of
from kernelry_cpu.lowering.lower import lower
from kernelry_cpu.program.jobs import round_up
from kernelry_cpu.program.program import Program, Step
from kernelry_cpu.program.views import Array, Buffer, View
from kernelry_cpu.simd.targets import LINE_BYTES, Target

# The share by which the file may grow, to spare steps that would save little.
_SLACK = 0.01


@dataclass(eq=False)
class _Blob:
    data: Array
    # The first buffer that holds it.
    buffer: Buffer
    offset: int = 0


class Weights:
    """For each of `programs`. Call at most one of the methods that expand, and then `finish`."""

    def __init__(
        self, request: kr.ExportRequest, target: Target, programs: Sequence[Program]
    ) -> None:
        self._request, self._target, self._programs = request, target, programs
        self._by_contents: dict[bytes, _Blob] = {}
        self._by_origin: dict[Hashable, _Blob] = {}
        self._made: dict[Buffer, _Blob] = {}
        self._loader = Program(target, 1)

    def _blob(self, buffer: Buffer) -> _Blob:
        origin = (buffer.value, buffer.layout and buffer.layout[0]) if buffer.value else buffer
        if origin not in self._by_origin:
            array: Any = buffer.value.constant if buffer.value else buffer.literal
            array = buffer.layout[1](array) if buffer.layout else array
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            digest = hashlib.sha256(data.data).digest()
            self._by_origin[origin] = self._by_contents.setdefault(digest, _Blob(data, buffer))
        return self._by_origin[origin]

    def _blobs(self, programs: Iterable[Program]) -> list[_Blob]:
        buffers = (x for program in programs for step in program.steps for x in _constants(step))
        return [*dict.fromkeys(map(self._blob, buffers))]

    def _expansions(self) -> dict[_Blob, Program]:
        """For those whose sources are enough smaller."""
        blobs, graphs = self._blobs(self._programs), dict[_Blob, Graph]()
        for blob in blobs:
            value, layout = blob.buffer.value, layout_of(blob.buffer)
            if value and layout and blob.data.size:
                graph = self._request.expansion(value, layout)
                graphs |= {blob: graph} if graph else {}
        sources = {blob: self._sources(graph) for blob, graph in graphs.items()}
        sources = {blob: own for blob, own in sources.items() if blob not in own}
        ready, users = {*blobs} - {*sources}, Counter(x for own in sources.values() for x in own)
        savings = {
            blob: blob.data.size - sum(x.data.size / users[x] for x in own if x not in ready)
            for blob, own in sources.items()
        }
        least = sum(blob.data.size - max(savings.get(blob, 0), 0) for blob in blobs)
        chosen, slack = {}, _SLACK * least
        for blob in sorted(savings, key=savings.__getitem__):
            slack -= max(savings[blob], 0)
            if slack < 0 and not any(blob in own for own in sources.values()):
                chosen[blob] = lower(graphs[blob], self._target, 1)
        return chosen

    def _sources(self, graph: Graph) -> list[_Blob]:
        values = [*(x for node in graph.nodes for x in node.operands()), *graph.outputs]
        constants = (Buffer(x.size, x.dtype, x) for x in values if x.is_constant)
        return [*dict.fromkeys(map(self._blob, constants))]

    def expand_on_loading(self) -> Program:
        """The program that does so."""
        for blob, expansion in self._expansions().items():
            buffer = Buffer(blob.data.size, blob.data.dtype, Value(kr.Spec((), blob.data.dtype)))
            self._made[buffer] = blob
            self._loader.steps += _writing_to(buffer, expansion)
        return self._loader

    def expand_in_each_run(self) -> None:
        """Into the arena, just before each is first read, but never within a loop."""
        expansions = self._expansions()
        for program in self._programs:
            steps = list[Step]()
            first_jump = next((i for i, step in enumerate(program.steps) if step.jumps), None)
            for i, step in enumerate(program.steps):
                readers = program.steps[i:] if i == first_jump else [step]
                for buffer in (x for reader in readers for x in _constants(reader)):
                    if expansion := expansions.get(self._blob(buffer)):
                        buffer.value = buffer.layout = buffer.literal = None
                        steps += _writing_to(buffer, expansion)
                steps.append(step)
            program.steps = steps

    def finish(self, alignment: int) -> bytes:
        """The file. This also sets `stamp`, `kept`, and `made`: the count of bytes before it."""
        self.made, made = 0, dict.fromkeys(self._made.values())
        for blob in made:
            self.made += round_up(blob.data.size, LINE_BYTES)
            blob.offset = -self.made
        parts, size = list[bytes | memoryview](), LINE_BYTES
        for programs in (self._programs, [self._loader]):
            self.kept = size
            for blob in self._blobs(programs):
                if not blob.offset:
                    blob.offset, padding = size, -blob.data.size % alignment
                    parts += [blob.data.data, bytes(padding)]
                    size += blob.data.size + padding
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part)
        self.stamp = int.from_bytes(digest.digest()[:8], "little", signed=True)
        return b"".join([digest.digest()[:8].ljust(LINE_BYTES, b"\0"), *parts])

    def offset_of(self, buffer: Buffer) -> int:
        return (self._made.get(buffer) or self._blob(buffer)).offset


def _constants(step: Step) -> Iterable[Buffer]:
    buffers = (x.buffer for x in step.arguments if type(x) is View)
    return (x for x in buffers if x.literal is not None or (x.value and x.value.is_constant))


def _writing_to(buffer: Buffer, expansion: Program) -> list[Step]:
    (result,) = expansion.outputs
    assert result.buffer.nbytes == buffer.nbytes

    def moved(x: object) -> object:
        return x._replace(buffer=buffer) if type(x) is View and x.buffer is result.buffer else x

    return [replace(step, arguments=[*map(moved, step.arguments)]) for step in expansion.steps]  # type: ignore[list-item]
