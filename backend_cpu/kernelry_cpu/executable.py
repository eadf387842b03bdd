"""A program loaded into this process, and run with no Python between its steps."""

import ctypes
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from kernelry_cpu import native_code
from kernelry_cpu.aligned import aligned_empty
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.kernels.layout import Layout
from kernelry_cpu.kernels.program import Program
from kernelry_cpu.kernels.views import Shape
from kernelry_cpu.simd.runner import ThreadedRunner, counters_per_thread
from kernelry_cpu.threads import pool

# In multiply-adds: about what one thread does while another wakes up.
_WORTH_A_THREAD = 1 << 22
# In floats: a larger arena is not kept for the next call.
_LARGEST_KEPT_ARENA = 1 << 27

_Runner = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 8)
_Callback = ctypes.CFUNCTYPE(None)
# Scratch memory and its address, shared by all programs: one for each concurrent caller.
_arenas: list[tuple[Array, int]] = []


@cache
def _yield_address() -> int | None:
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


class Executable:
    """Never changes once made, so any number of threads can run it at once."""

    def __init__(self, program: Program, output_shapes: Sequence[Shape]) -> None:
        layout = Layout(program)
        self.given = layout.given
        self.step_names = [step.name for step in program.steps]
        self._output_shapes = output_shapes
        self._arena_size = layout.arena_size
        self._threads = max(1, min(program.threads, program.cost // _WORTH_A_THREAD))
        self._code = {step.kernel: native_code.load(step.kernel) for step in program.steps}
        self._words = np.array(layout.words(lambda kernel: self._code[kernel].address), np.int64)
        self._words_address = self._words.ctypes.data
        host = native_code.host_target()
        assert host is not None
        self._runner_code = native_code.load(ThreadedRunner(host))
        self._runner = _Runner(self._runner_code.address)
        self._Counters = ctypes.c_int64 * (
            (self._threads + 1) * counters_per_thread(len(program.steps))
        )
        self._Bases = ctypes.c_void_p * (1 + len(output_shapes) + len(self.given))

    @staticmethod
    def address_of(handle: Array) -> int:
        return handle.ctypes.data

    def run(
        self, addresses: list[int], owners: object, after_step: Callable[[], None] | None = None
    ) -> tuple[Array, ...]:
        """`addresses` are those of the `given` buffers, and `owners` keeps them valid."""
        outputs = tuple([aligned_empty(shape) for shape in self._output_shapes])
        arena = _take_arena(self._arena_size)
        bases = self._Bases(arena[1], *[y.ctypes.data for y in outputs], *addresses)
        counters = self._Counters()
        # If the caller is interrupted, helpers carry on, so the task must hold the memory. A
        # helper that comes after the end finds no job, and touches only `counters`.
        in_use = [outputs, arena, owners]
        steps, threads = len(self.step_names), self._threads

        def task(thread: int, callback: Any = None) -> None:
            if in_use:
                arguments = (bases, counters, thread, threads, _yield_address(), callback)
                self._runner(self._words_address, steps, *arguments)

        if threads > 1:
            pool.offer(task, threads - 1)
        task(0, None if after_step is None else _Callback(after_step))
        in_use.clear()
        if arena[0].size <= _LARGEST_KEPT_ARENA:
            _arenas.append(arena)
        return outputs

    def timed(
        self, addresses: list[int], owners: object
    ) -> tuple[tuple[Array, ...], list[tuple[str, float]]]:
        """`run`, with each step's name and seconds."""
        marks = [time.perf_counter()]
        outputs = self.run(addresses, owners, lambda: marks.append(time.perf_counter()))
        seconds = [end - start for start, end in pairwise(marks)]
        return outputs, list(zip(self.step_names, seconds, strict=True))


def _take_arena(size: int) -> tuple[Array, int]:
    try:
        arena = _arenas.pop()
        if arena[0].size >= size:
            return arena
    except IndexError:
        pass
    array = aligned_empty((size,))
    return array, array.ctypes.data
