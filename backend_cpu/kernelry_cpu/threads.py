"""The helper threads that all callers share. They sleep when there is no work."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue


class Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tasks: SimpleQueue[tuple[Callable[[int], None], int]] = SimpleQueue()
        self._size = 0
        self._growing = threading.Lock()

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


def _serve(tasks: SimpleQueue[tuple[Callable[[int], None], int]]) -> None:
    while True:
        task, index = tasks.get()
        task(index)
        del task


pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
