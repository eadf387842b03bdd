"""Timing a program's steps from Python. One in a loop gets the time of all its turns."""

import time
from collections.abc import Sequence


class Stopwatch:
    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._seconds = names, dict[int, float]()
        self._last = time.perf_counter()

    def __call__(self, step: int) -> None:
        """That step, or a job of it, has just ended."""
        self._seconds[step] = self._seconds.get(step, 0) + time.perf_counter() - self._last
        self._last = time.perf_counter()

    @property
    def steps(self) -> list[tuple[str, float]]:
        """Those that ran."""
        return [(self._names[step], seconds) for step, seconds in sorted(self._seconds.items())]
