"""Counting and releasing tensors."""

from collections.abc import Mapping
from typing import NamedTuple

from kernelry.engine.data import storage


class Memory(NamedTuple):
    """Live tensors, and the bytes of every copy of them on every backend."""

    num_tensors: int
    num_bytes: int


def memory() -> Memory:
    """What live tensors hold now. Backends' pools of spare memory are not counted."""
    alive = [found for found in (ref() for ref in storage.live.copy()) if found is not None]
    # Sets, because a reshaped tensor shares its source's memory.
    arrays = {(x.ctypes.data, x.nbytes) for s in alive if (x := s.host) is not None}
    buffers = {buffer for s in alive for buffer in s.copies.copy().values()}
    tensors = sum(not isinstance(s, storage.Alias) for s in alive)
    return Memory(tensors, sum(size for _, size in arrays) + sum(b.nbytes for b in buffers))


def dispose(anything: object) -> None:
    """Release the tensors, models and jitted functions in `anything`, containers included.

    Optional: whatever becomes unreachable is released anyway.
    """
    pending, seen = [anything], set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if hasattr(type(item), "_dispose"):
            item._dispose()  # type: ignore[attr-defined]
        elif isinstance(item, Mapping):
            pending.extend(item.values())
        elif isinstance(item, list | tuple | set | frozenset):
            pending.extend(item)
