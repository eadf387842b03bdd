"""Calling a function that the generator did not write: `failed = function(table)`.

The table holds each array's address and then its lengths. Once a call has failed, the program's
later ones are skipped, since their inputs are garbage.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from typing_extensions import override

from kernelry_cpu.program.jobs import MOVE_COST
from kernelry_cpu.program.lengths import Length
from kernelry_cpu.program.program import Program, Step
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Int


class Arguments(NamedTuple, Generic[Ptr, Word]):
    function: Word
    failed: Ptr
    arrays: Sequence[Ptr]
    shapes: Sequence[Sequence[Word]]


@dataclass(frozen=True)
class ForeignCall(Template[Arguments[View, Length], Arguments[Pointer, Int]]):
    is_first: bool

    @override
    def emit(self, f: Function, a: Arguments[Pointer, Int], job: Int, thread: Int) -> None:
        pairs = zip(a.arrays, a.shapes, strict=True)
        words = [word for array, shape in pairs for word in (array.as_int(), *shape)]
        table = f.stack(len(words), f.target.word)
        for i, word in enumerate(words):
            table[i] = word
        if self.is_first:
            a.failed[0] = 0
        with f.when(a.failed[0].equals(0)):
            call = f"call {f.word_type} {Pointer.at(a.function).name}({table})"
            a.failed[0] = f.emit(Int, f.word_type, call)


def call(program: Program, function: int, arrays: Sequence[View]) -> Step:
    """`arrays` are dense."""
    template = ForeignCall(is_first=program.failure_row is None)
    arguments = Arguments(function, program.failure(), list(arrays), [x.shape for x in arrays])
    cost = sum(x.size for x in arrays) * MOVE_COST
    return program.launch(template, arguments, lanes=1, jobs=1, cost=cost)
