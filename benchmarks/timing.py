"""Interleaved timing. A machine's speed drifts, so only ratios within a round mean much."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

import kernelry as kr
from kernelry_cpu.native import loader
from kernelry_cpu.simd.targets import ALL_TARGETS, Target

# Long enough for threads that spin after a call to go to sleep before the next contender's turn.
_PAUSE_SECONDS = 0.002


class Timings:
    """Seconds a call, for each contender and round."""

    def __init__(self, rounds: Mapping[str, list[float]]) -> None:
        self.rounds = rounds

    def median(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    def ratio(self, name: str, peer: str) -> float:
        """The median over rounds of `name`'s time divided by `peer`'s."""
        pairs = zip(self.rounds[name], self.rounds[peer], strict=True)
        return statistics.median(ours / theirs for ours, theirs in pairs)


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    seconds: float = 3.0,
    turn: float = 0.03,
    pause: float = _PAUSE_SECONDS,
) -> Timings:
    """Give each contender turns of about `turn` seconds, for about `seconds` in all.

    A turn starts with an untimed call, which refills the caches and wakes the threads.
    """
    calls = {name: _calls_per_turn(run, turn) for name, run in contenders.items()}
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(rounds[order[0]]) < 5:
        for name in order:
            time.sleep(pause)
            contenders[name]()
            rounds[name].append(_time(contenders[name], calls[name]))
        order.reverse()
    return Timings(rounds)


def _time(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def _calls_per_turn(run: Callable[[], object], turn: float) -> int:
    run()
    calls = 1
    while (taken := _time(run, calls)) * calls < turn / 4:
        calls *= 4
    return max(1, round(turn / taken))


def disagreement(ours: object, theirs: object) -> float:
    """The largest difference, as a part of the largest number."""
    return float(np.abs(np.subtract(ours, theirs, dtype=float)).max() / np.abs(theirs).max())


def require_agreement(name: str, ours: object, theirs: object, tolerance: float = 1e-4) -> None:
    """Stop unless the answers agree within `tolerance` of the largest."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape:
        raise SystemExit(f"{name}: shapes {ours.shape} and {theirs.shape} differ.")
    if not (error := disagreement(ours, theirs)) <= tolerance:
        raise SystemExit(f"{name}: the answers differ by {error:.2g} of the largest.")


def instruction_set() -> Target:
    """The one that cpu's kernels use."""
    return ALL_TARGETS.get(kr.flags.cpu_target) or loader.host_target()


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()
