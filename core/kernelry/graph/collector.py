"""Keeping Python's garbage collector out of the building of a plan."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

# Not empty while we are the reason that it is off.
_pauses: list[None] = []


@contextmanager
def collector_paused() -> Iterator[None]:
    """Building makes many short-lived objects, which would set off scans of the whole heap.

    The pause is the whole process's. benchmarks/new_shapes.py measures the time that it cuts.
    """
    if not gc.isenabled():
        yield
        return
    try:
        _pauses.append(None)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.clear()


def _resume_in_child() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


# The thread that paused it may not exist in a child.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
