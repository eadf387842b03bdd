"""Placing a program's buffers, and writing its steps as words for the runner."""

from collections.abc import Callable
from typing import Any

from kernelry_cpu.kernels.program import Program, ceil_div
from kernelry_cpu.kernels.views import Buffer, View
from kernelry_cpu.simd.kernel import Kernel
from kernelry_cpu.simd.runner import STEP_WORDS, job_cost
from kernelry_cpu.simd.targets import FLOAT_BYTES, LINE_FLOATS


class Layout:
    """A call's `bases` are the scratch arena, then the outputs, then the `given` buffers."""

    def __init__(self, program: Program) -> None:
        self._program = program
        used = [[x.buffer for x in step.arguments if type(x) is View] for step in program.steps]
        last_use = {buffer: i for i, buffers in enumerate(used) for buffer in buffers}
        self.given = [buffer for buffer in last_use if buffer.is_given]
        self._slots = {buffer: 1 + i for i, buffer in enumerate([*program.outputs, *self.given])}
        self._offsets: dict[Buffer, int] = {}
        self.arena_size = 0
        live: list[tuple[int, int, Buffer]] = []
        for i, buffers in enumerate(used):
            live = [placed for placed in live if last_use[placed[2]] >= i]
            for buffer in buffers:
                if buffer not in self._slots and buffer not in self._offsets:
                    self._place(buffer, live)

    def _place(self, buffer: Buffer, live: list[tuple[int, int, Buffer]]) -> None:
        """In the lowest gap that fits, which is the one most likely to be in the cache."""
        size = ceil_div(buffer.size, LINE_FLOATS) * LINE_FLOATS
        start = at = 0
        while at < len(live) and live[at][0] < start + size:
            start, at = live[at][1], at + 1
        live.insert(at, (start, start + size, buffer))
        self._offsets[buffer] = start
        self.arena_size = max(self.arena_size, start + size)

    def words(self, address_of: Callable[[Kernel], int]) -> list[int]:
        steps = self._program.steps
        records: list[int] = []
        arguments: list[Any] = []
        for step in steps:
            records += [
                address_of(step.kernel),
                step.jobs,
                STEP_WORDS * len(steps) + len(arguments),
                job_cost(step.cost, step.jobs),
            ]
            for argument in step.arguments:
                if type(argument) is View:
                    offset = self._offsets.get(argument.buffer, 0) + argument.offset
                    arguments += [self._slots.get(argument.buffer, 0), offset * FLOAT_BYTES]
                elif type(argument) is Kernel:
                    arguments.append(address_of(argument))
                else:
                    arguments.append(argument)
        return records + arguments
