"""Placing a program's buffers, and writing its steps as words for the runner."""

from collections.abc import Callable

from kernelry_cpu.kernels.program import Program, ceil_div
from kernelry_cpu.kernels.views import Buffer, View
from kernelry_cpu.simd.kernel import Kernel
from kernelry_cpu.simd.runner import STEP_WORDS, job_cost
from kernelry_cpu.simd.targets import LINE_FLOATS

_FLOAT_BYTES = 4


class Layout:
    """A call's `bases` are the scratch arena, then the outputs, then the `given` buffers."""

    def __init__(self, program: Program) -> None:
        self._program = program
        last_use = {
            argument.buffer: i
            for i, step in enumerate(program.steps)
            for argument in step.arguments
            if isinstance(argument, View)
        }
        self.given = [buffer for buffer in last_use if buffer.is_given]
        self._slots = {buffer: 1 + i for i, buffer in enumerate([*program.outputs, *self.given])}
        self._offsets: dict[Buffer, int] = {}
        self.arena_size = 0
        live: list[tuple[int, int, Buffer]] = []
        for i, step in enumerate(program.steps):
            live = [placed for placed in live if last_use[placed[2]] >= i]
            for argument in step.arguments:
                if isinstance(argument, View):
                    self._place(argument.buffer, live)

    def _place(self, buffer: Buffer, live: list[tuple[int, int, Buffer]]) -> None:
        """In the lowest gap that fits, which is the one most likely to be in the cache."""
        if buffer in self._slots or buffer in self._offsets:
            return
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
        arguments: list[int] = []
        for step in steps:
            records += [
                address_of(step.kernel),
                step.jobs,
                STEP_WORDS * len(steps) + len(arguments),
                job_cost(step.cost, step.jobs),
            ]
            for argument in step.arguments:
                if isinstance(argument, View):
                    offset = self._offsets.get(argument.buffer, 0) + argument.offset
                    arguments += [self._slots.get(argument.buffer, 0), offset * _FLOAT_BYTES]
                elif isinstance(argument, Kernel):
                    arguments.append(address_of(argument))
                else:
                    arguments.append(argument)
        return records + arguments
