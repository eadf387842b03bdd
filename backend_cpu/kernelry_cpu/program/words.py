"""Writing a program as the words that the runner reads."""

from collections.abc import Callable
from typing import Any

from kernelry_cpu.program.arena import Arena
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.abi import Kernel
from kernelry_cpu.simd.runner import STEP_WORDS, job_cost


class Linker:
    """A call's `bases` are the arena, then the program's results, then the `given` buffers."""

    def __init__(self, program: Program) -> None:
        self._steps = program.steps
        used = [[x.buffer for x in step.arguments if type(x) is View] for step in program.steps]
        self.given = list({buffer: None for each in used for buffer in each if buffer.is_given})
        own_base = [*(view.buffer for view in program.results), *self.given]
        self._bases = bases = {buffer: 1 + i for i, buffer in enumerate(own_base)}
        self.arena = Arena([[buffer for buffer in each if buffer not in bases] for each in used])

    def words(self, address_of: Callable[[Kernel], int]) -> list[int]:
        records: list[int] = []
        arguments: list[Any] = []
        for step in self._steps:
            records += [
                address_of(step.kernel),
                step.jobs,
                STEP_WORDS * len(self._steps) + len(arguments),
                job_cost(step.cost, step.jobs),
            ]
            for x in step.arguments:
                if type(x) is View:
                    offset = self.arena.offsets.get(x.buffer, 0) + x.offset * x.dtype.itemsize
                    arguments += [self._bases.get(x.buffer, 0), offset]
                else:
                    arguments.append(address_of(x) if type(x) is Kernel else x)
        return records + arguments
