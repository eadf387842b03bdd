"""A program loaded into this process, and run with no Python between its steps."""

import ctypes
import threading
import time

from kernelry_cpu.native import loader
from kernelry_cpu.native.heap import new_result
from kernelry_cpu.native.jumping import Jumping
from kernelry_cpu.native.threads import pool
from kernelry_cpu.program.alignment import address_of, aligned_empty
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import Array
from kernelry_cpu.program.words import Linker
from kernelry_cpu.runtime.stopwatch import Stopwatch
from kernelry_cpu.simd.elements import UINT8
from kernelry_cpu.simd.runner import BUDGET, SERIAL_HEADER, CallHeader, ThreadedRunner, call_words

# In multiply-adds: about what one thread does while another wakes up.
_WORTH_A_THREAD = 1 << 22
# In bytes: a larger arena is not kept for the next call.
_LARGEST_KEPT_ARENA = 1 << 29
# More than any budget or number of jobs.
_ENDLESS = 1 << 62
_STEPS = CallHeader._fields.index("steps")
_HEADER_BYTES = SERIAL_HEADER * ctypes.sizeof(ctypes.c_void_p)

_Runner = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
# Scratch memory and its address, shared by all programs: one for each concurrent caller.
_arenas: list[tuple[Array, int]] = []


class Executable:
    """Never changes once made, so any number of threads can run it at once."""

    def __init__(self, program: Program) -> None:
        linker = Linker(program)
        self.given = linker.given
        self.step_names = [step.name for step in program.steps]
        self._cores, self._writes_inputs = program.threads, bool(program.donated)
        self._code = {kernel: loader.load(kernel) for kernel in program.kernels()}
        self._sizes = linker.sizer(lambda kernel: self._code[kernel].address)
        host = loader.host_target()
        assert host is not None
        self._runner_code = loader.load(ThreadedRunner(host))
        self._runner = _Runner(self._runner_code.address)
        self._jumping = Jumping(program, host, 2 * _WORTH_A_THREAD) if linker.has_jumps else None
        self._Bases = ctypes.c_void_p * (SERIAL_HEADER + linker.base_count)
        self._Call = ctypes.c_int64 * call_words(len(program.steps), program.threads)

    address_of = staticmethod(address_of)

    def run(
        self, addresses: list[int], owners: object, watch: Stopwatch | None = None
    ) -> tuple[Array, ...]:
        """`addresses` are those of the `given` buffers, and `owners` keeps them valid."""
        sizes = self._sizes()
        allocated = [new_result(*result) for result in sizes.results]
        outputs = tuple([array for array, _ in allocated])
        arena = _take_arena(sizes.arena)
        table = self._Bases(0, 0, arena[1], *[address for _, address in allocated], *addresses)
        bases = ctypes.addressof(table) + _HEADER_BYTES

        def on_threads(first: int, end: int, cost: int) -> None:
            header = (first, sizes.address, bases, end)
            if self._cores == 1 or cost < 2 * _WORTH_A_THREAD:
                self._lead(self._Call(*header, 1), cost, watch)
            else:
                in_use = [self, table, outputs, arena, owners]
                self._run_with_helpers(header, cost, sizes.words, in_use, watch)

        if self._jumping:
            self._jumping.run(sizes, bases, on_threads, watch)
        else:
            on_threads(0, len(self.step_names), sizes.cost)
        if arena[0].size <= _LARGEST_KEPT_ARENA:
            _arenas.append(arena)
        return outputs

    def _lead(
        self, call: "ctypes.Array[ctypes.c_int64]", cost: int, watch: Stopwatch | None
    ) -> None:
        """The caller's own part, which ends when the call's last step has."""
        steps = call[_STEPS]
        # Only the main thread handles signals. Another would wait for the GIL to no purpose.
        interruptible = cost > BUDGET and threading.current_thread() is threading.main_thread()
        while (reached := call[0]) < steps:
            end = steps if watch is None else reached + 1
            self._runner(call, 0, end, BUDGET if interruptible else _ENDLESS)
            if watch is not None:
                watch(reached)

    def _run_with_helpers(
        self,
        header: tuple[int, ...],
        cost: int,
        words: Array,
        in_use: list[object],
        watch: Stopwatch | None,
    ) -> None:
        """If the caller is interrupted, helpers finish their jobs, so they hold `in_use`."""
        runner, steps, caller = self._runner, header[_STEPS], object()
        call = self._Call(*header)
        # All that a helper touches once the plan has ended. It keeps no weights alive.
        needed = (self._runner_code, words, pool)

        working: set[int] = set()

        def task(thread: int, needed: object = needed) -> None:
            working.add(thread)
            if in_use:
                runner(call, thread, steps, _ENDLESS)
            working.discard(thread)

        try:
            pool.callers.add(caller)
            # Other callers already keep cores busy, and need no barriers to do so.
            helpers = max(0, min(cost // _WORTH_A_THREAD - 1, self._cores - len(pool.callers)))
            call[len(header) : len(CallHeader._fields)] = [1 + helpers, *pool.signals()]
            pool.offer(task, helpers)
            self._lead(call, cost, watch)
        except BaseException:
            # Backwards, so that all jobs are taken before any step counts as finished.
            for counter in reversed(range(len(CallHeader._fields), len(call))):
                call[counter] = _ENDLESS
            # A job that ended late could write over the next call's entries of a cache.
            while self._writes_inputs and working:
                time.sleep(0)
            raise
        finally:
            pool.callers.discard(caller)
        in_use.clear()

    def timed(
        self, addresses: list[int], owners: object
    ) -> tuple[tuple[Array, ...], list[tuple[str, float]]]:
        """`run`, with each step's name and seconds."""
        watch = Stopwatch(self.step_names)
        return self.run(addresses, owners, watch), watch.steps


def _take_arena(size: int) -> tuple[Array, int]:
    try:
        arena = _arenas.pop()
        if arena[0].size >= size:
            return arena
    except IndexError:
        pass
    return aligned_empty((size,), UINT8)
