"""Independent launches as one step, so that threads share all their jobs and meet only once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from typing_extensions import override

from kernelry_cpu.program.program import Inlined, Program, Step
from kernelry_cpu.simd.abi import Template
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Condition, Int

# Each job walks the list of parts from its start.
_MOST_PARTS = 64
_JOBS, _LENGTH, _KERNEL, _ARGUMENTS = range(4)


@dataclass(frozen=True)
class Parts(Template[Inlined, tuple[Pointer, Pointer]]):
    """Its jobs are the first part's, then the second's, and so on."""

    @override
    def emit(self, f: Function, a: tuple[Pointer, Pointer], job: Int, thread: Int) -> None:
        words, bases = a

        def visit(values: list[Any]) -> tuple[list[Any], Condition]:
            part, own = values
            with f.when(own < part[_JOBS]):
                Pointer.at(part[_KERNEL]).call(part + _ARGUMENTS, bases, own, thread)
            return [part + (part[_LENGTH] + _ARGUMENTS), own - part[_JOBS]], own >= part[_JOBS]

        f.iterate([words, job], visit)


def launch(program: Program, steps: Sequence[Step]) -> None:
    for first in range(0, len(steps), _MOST_PARTS):
        parts = steps[first : first + _MOST_PARTS]
        if len(parts) == 1:
            program.steps.append(parts[0])
        else:
            jobs, cost = sum(part.jobs for part in parts), sum(part.cost for part in parts)
            program.launch(Parts(), Inlined(parts), lanes=1, jobs=jobs, cost=cost)
