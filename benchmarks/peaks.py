"""What one core can do at most: multiply-adds, and reading from memory. Run it to see both."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

import kernelry as kr
from kernelry_cpu.native import loader
from kernelry_cpu.simd.elements import FLOAT32
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.targets import Target
from kernelry_cpu.simd.values import Int
from timing import instruction_set, interleave, processor

# Enough independent sums to hide the latency of two multiply-add units.
_SUMS = 12
_TURNS = 1 << 22
# In floats: far more than a last-level cache.
_BEYOND_CACHES = 1 << 26


class _Loop(NamedTuple):
    """`loop(data, turns)` does a multiply-add on each sum in each turn."""

    target: Target
    # Whether each one also reads the next vector of `data`.
    reads: bool

    def source(self) -> str:
        f = Function(self.target, (Pointer, Int))
        data, turns = f.parameters[0].cast(FLOAT32), f.parameters[1]
        x, *sums = [(data + i * f.lanes).load() for i in range(_SUMS + 1)]
        with f.loop(0, turns, carry=sums) as loop:
            start = data + loop.index * (_SUMS * f.lanes)
            terms = [(start + i * f.lanes).load() if self.reads else x for i in range(_SUMS)]
            loop.values = [x.multiply_add(*pair) for pair in zip(terms, loop.values, strict=True)]
        for i, total in enumerate(loop.values):
            (data + i * f.lanes).store(total)
        return str(f)


class Probe(NamedTuple):
    """`run()` does `amount` multiply-adds, or reads that many bytes."""

    run: Callable[[], object]
    amount: int


def _runner(reads: bool, data: np.ndarray, turns: int) -> Callable[[], object]:
    with kr.flags.override(cache_dir=""):
        code = loader.load(_Loop(instruction_set(), reads))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    return lambda: signature(code.address)(data.ctypes.data, turns)


def _together(runs: list[Callable[[], object]]) -> Callable[[], None]:
    pool = ThreadPoolExecutor(len(runs))

    def on_all_threads() -> None:
        others = [pool.submit(run) for run in runs[1:]]
        runs[0]()
        wait(others)

    return on_all_threads


def multiply_adds(threads: int = 1) -> Probe:
    """On several threads at once, since two of them may share a core's units."""
    lanes = instruction_set().lanes
    run = _runner(False, np.zeros((_SUMS + 1) * lanes, np.float32), _TURNS)
    return Probe(_together([run] * threads), threads * _TURNS * _SUMS * lanes)


def memory_reads(threads: int = 1) -> Probe:
    parts = np.full((threads, _BEYOND_CACHES), 0, np.float32)
    turns = _BEYOND_CACHES // (_SUMS * instruction_set().lanes)
    return Probe(_together([_runner(True, part, turns) for part in parts]), parts.nbytes)


def best_rate(probe: Probe) -> float:
    return probe.amount / min(interleave({"": probe.run}, 0.2, 0.005).rounds[""])


def rates() -> tuple[float, float]:
    """The best multiply-adds a second, and bytes a second, of several tries."""
    probes = {"arithmetic": multiply_adds(), "memory": memory_reads()}
    rounds = interleave({name: probe.run for name, probe in probes.items()}, 0.5, 0.005).rounds
    arithmetic, memory = (probe.amount / min(rounds[name]) for name, probe in probes.items())
    return arithmetic, memory


def summary(arithmetic: float, memory: float) -> str:
    peaks = f"{2e-9 * arithmetic:.0f} GFLOP/s and {1e-9 * memory:.0f} GB/s a core"
    return f"{processor()}, {instruction_set().name}: {peaks}"


if __name__ == "__main__":
    print(summary(*rates()))
