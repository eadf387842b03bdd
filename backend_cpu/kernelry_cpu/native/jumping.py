"""Running a program that has loops or branches.

One thread follows the jumps. The steps between two of them are a stretch, and where one is worth
several threads, the runner pauses and Python hands that stretch to the threaded runner.
"""

import ctypes
from collections.abc import Callable
from itertools import groupby

from kernelry_cpu.kernels.jumps import Pause
from kernelry_cpu.native import loader
from kernelry_cpu.program.alignment import address_of
from kernelry_cpu.program.program import Program, Rest
from kernelry_cpu.program.views import Array
from kernelry_cpu.program.words import Sizes
from kernelry_cpu.runtime.stopwatch import Stopwatch
from kernelry_cpu.simd.runner import BUDGET, PAUSED, SERIAL_HEADER, STEP_WORDS, SerialRunner
from kernelry_cpu.simd.targets import Target

_Runner = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
# The first step of each stretch that takes threads: its end, and its cost.
_Heavy = dict[int, tuple[int, int]]


class Jumping:
    def __init__(self, program: Program, host: Target, least_cost: int) -> None:
        self._steps, self._least_cost = len(program.steps), least_cost
        self._code = loader.load(SerialRunner(host))
        self._runner = _Runner(self._code.address)
        runs = groupby(range(self._steps), lambda i: program.steps[i].jumps)
        stretches = [[*numbers] for jumps, numbers in runs if not jumps and program.threads > 1]
        self._stretches = [(numbers[0], numbers[-1] + 1) for numbers in stretches]
        if stretches:
            self._pause = loader.load(program.step(Pause(), Rest(), lanes=1, jobs=1, cost=0).kernel)
        self._latest: tuple[Sizes, Array, _Heavy] | None = None

    def run(
        self,
        sizes: Sizes,
        bases: int,
        on_threads: Callable[[int, int, int], None],
        watch: Stopwatch | None,
    ) -> None:
        """`on_threads(first, end, cost)` runs a stretch."""
        if (latest := self._latest) is None or latest[0] is not sizes:
            latest = self._latest = sizes, *self._with_pauses(sizes.words)
        words, heavy = address_of(latest[1]), latest[2]
        reached = ctypes.c_int64.from_address(bases - SERIAL_HEADER * ctypes.sizeof(ctypes.c_int64))
        while (step := reached.value) < self._steps:
            self._runner(words, bases, self._steps, 1 if watch else BUDGET)
            if (first := reached.value - PAUSED) >= 0:
                on_threads(first, *heavy[first])
                reached.value = heavy[first][0]
            elif watch:
                watch(step)

    def _with_pauses(self, words: Array) -> tuple[Array, _Heavy]:
        words, heavy = words.copy(), {}
        records = words[: self._steps * STEP_WORDS].reshape(-1, STEP_WORDS)
        costs = (records[:, 1] * records[:, 3]).tolist()
        for first, end in self._stretches:
            if (cost := sum(costs[first:end])) >= self._least_cost:
                heavy[first], records[first, :2] = (end, cost), (self._pause.address, 1)
        return words, heavy
