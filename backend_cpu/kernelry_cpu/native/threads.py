"""The helper threads that all callers share. They sleep when there is no work."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from itertools import count
from queue import SimpleQueue


class Pool:
    def __init__(self) -> None:
        self._latest, self._tickets = ctypes.c_int64(), count(1)
        self.reset()

    def reset(self) -> None:
        self._tasks: SimpleQueue[tuple[Callable[[int], None], int]] = SimpleQueue()
        self._size = 0
        self._growing = threading.Lock()
        # A token for each call in progress that could use helpers.
        self.callers: set[object] = set()

    def signals(self) -> tuple[int, int, int]:
        """The last three words of a new call's header."""
        return _yield_address(), ctypes.addressof(self._latest), next(self._tickets)

    def offer(self, task: Callable[[int], None], helpers: int) -> None:
        """Have `task(1)` to `task(helpers)` called, when and if threads are free."""
        if self._size < helpers:
            self._grow(helpers)
        for index in range(1, min(helpers, self._size) + 1):
            self._tasks.put((task, index))

    def _grow(self, size: int) -> None:
        with self._growing:
            while self._size < size:
                name = f"kernelry-{self._size + 1}"
                thread = threading.Thread(target=_serve, args=[self._tasks], name=name, daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    return  # no more threads to be had; the caller does the work itself
                self._size += 1


@cache
def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _serve(tasks: SimpleQueue[tuple[Callable[[int], None], int]]) -> None:
    while True:
        task, index = tasks.get()
        task(index)
        del task


pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
