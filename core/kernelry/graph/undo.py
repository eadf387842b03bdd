"""Taking back what a trace that must be repeated has done to objects."""

from typing import Any

from kernelry.graph.snapshot import Snapshot


class Undo:
    """For attributes, lists and dicts. It cannot take back a draw of random numbers, for one."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._saved: list[tuple[Any, Any]] = [(held, held.copy()) for held in snapshot.mutables]

    def __call__(self) -> None:
        for held, saved in self._saved:
            if isinstance(held, list):
                held[:] = saved
            else:
                for key in held.keys() - saved.keys():
                    del held[key]
                held.update(saved)
