"""Writing a program as the words that the runner reads."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernelry_cpu.program.alignment import address_of as address_of_array
from kernelry_cpu.program.arena import Arena
from kernelry_cpu.program.lengths import Dim, Length, Numbers, hint, is_free, larger, smaller
from kernelry_cpu.program.program import BaseOf, Label, Program
from kernelry_cpu.program.views import Array, Buffer, View
from kernelry_cpu.simd.abi import Kernel
from kernelry_cpu.simd.elements import DType
from kernelry_cpu.simd.runner import BUDGET, STEP_WORDS

_KEPT_SIZES = 4


class Sizes(NamedTuple):
    """All of a program that depends on its free lengths."""

    words: Array
    address: int
    arena: int
    cost: int
    results: list[tuple[Numbers, DType]]


class Linker:
    """A call's `bases` are the arena, then the program's results, then the `given` buffers.

    After them is room for those that move.
    """

    def __init__(self, program: Program) -> None:
        self._steps, self._results, self._cost = program.steps, program.results, program.cost
        self.has_jumps = any(step.jumps for step in program.steps)
        self._numbers = {step: i for i, step in enumerate(program.steps)}
        used = [[x.buffer for x in step.arguments if type(x) is View] for step in program.steps]
        moving = [x.buffer for step in self._steps for x in step.arguments if type(x) is BaseOf]
        if self.has_jumps:
            self._keep_through_loops(used)
        self.given = list({buffer: None for each in used for buffer in each if buffer.is_given})
        own_base = [*(view.buffer for view in program.results), *self.given, *moving]
        self.base_count = 1 + len(own_base)
        self._bases = bases = {buffer: 1 + i for i, buffer in enumerate(own_base)}
        self.arena = Arena([[buffer for buffer in each if buffer not in bases] for each in used])

    def _keep_through_loops(self, used: list[list[Buffer]]) -> None:
        """What a loop takes over from before it, or moves through, is in use until its end."""
        for i, (step, own) in enumerate(zip(self._steps, used, strict=True)):
            for buffer in own:
                own += [target for target in buffer.targets or () if target not in own]
            for label in step.arguments:
                if type(label) is Label and (turn := self._number_of(label)) < i:
                    inside = {buffer for each in used[turn:i] for buffer in each}
                    own += [x for each in used[: turn + 1] for x in each if x in inside]

    def _number_of(self, label: Label) -> int:
        return len(self._steps) if label.after is None else self._numbers[label.after] + 1

    def words(self, address_of: Callable[[Kernel], int]) -> list[Length]:
        records: list[Length] = []
        arguments: list[Any] = []
        for step in self._steps:
            records += [
                address_of(step.kernel),
                step.jobs,
                STEP_WORDS * len(self._steps) + len(arguments),
                smaller(step.cost // larger(step.jobs, 1), BUDGET),
            ]
            for x in step.arguments:
                if type(x) is View:
                    offset = self.arena.offsets.get(x.buffer, 0) + x.offset * x.dtype.itemsize
                    arguments += [self._bases.get(x.buffer, 0), offset]
                elif type(x) is Label:
                    arguments.append(self._number_of(x))
                elif type(x) is BaseOf:
                    arguments.append(self._bases[x.buffer])
                else:
                    arguments.append(address_of(x) if type(x) is Kernel else x)
        return records + arguments

    def sizer(self, address_of: Callable[[Kernel], int]) -> Callable[[], Sizes]:
        """Gives the sizes for the call in progress. A new length only refills some words."""
        words, shapes = self.words(address_of), [view.shape for view in self._results]
        lengths = [self.arena.size, self._cost, *(n for shape in shapes for n in shape)]
        places = [i for i, word in enumerate(words) if is_free(word)]
        free: dict[Length, int] = {
            x: i for i, x in enumerate(dict.fromkeys(filter(is_free, [*lengths, *words])))
        }
        template = np.array([*map(hint, words)], np.int64)
        at, which = np.array(places, np.intp), np.array([free[words[i]] for i in places], np.intp)
        dtypes, arena, cost = [view.dtype for view in self._results], self.arena.size, self._cost

        @lru_cache(maxsize=_KEPT_SIZES)
        def sizes(numbers: tuple[int, ...]) -> Sizes:
            def number(length: Length) -> int:
                return numbers[free[length]] if is_free(length) else length

            filled = template.copy()
            filled[at] = np.array(numbers, np.int64)[which]
            known = {shape: tuple(map(number, shape)) for shape in distinct}
            results = [(known[shape], dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
            return Sizes(filled, address_of_array(filled), number(arena), number(cost), results)

        distinct = dict.fromkeys(shapes)
        if not free:
            fixed = sizes(())
            return lambda: fixed
        evaluate = Dim.evaluator([*free])
        return lambda: sizes(evaluate())
