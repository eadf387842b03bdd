"""A length as an element, for a formula that computes with it."""

from dataclasses import dataclass

from typing_extensions import override

from kernelry_cpu.program.lengths import Length, is_free
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.abi import Template
from kernelry_cpu.simd.elements import DType
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Int
from kernelry_cpu.simd.vectors import Vec


@dataclass(frozen=True)
class StoreWord(Template[tuple[View, Length], tuple[Pointer, Int]]):
    @override
    def emit(self, f: Function, a: tuple[Pointer, Int], job: Int, thread: Int) -> None:
        out, word = a
        out.store_first(Vec.of_int(word, out.dtype))


def number(program: Program, length: Length, dtype: DType) -> View:
    if not is_free(length):
        return program.filled(length, dtype)
    out = program.new((), dtype)
    program.launch(StoreWord(), (out, length), lanes=1, jobs=1, cost=1)
    return out
