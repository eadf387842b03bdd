"""A snapshot that later changes do not reach."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.weak import exact_of
from kernelry.graph.snapshot import Snapshot


class State:
    def __init__(self, snapshot: Snapshot) -> None:
        self._outline, self._seen = snapshot.outline, snapshot.seen
        self._storages = [exact_of(x)._storage for x in snapshot.tensors]
        self._contents = list(map(_copy_of, snapshot.arrays))
        self._shapes = [array.shape for array in snapshot.arrays]

    def has_arrays_of(self, now: Snapshot) -> bool:
        return not now.arrays or (
            self._shapes == [array.shape for array in now.arrays]
            and self._contents == list(map(_bytes_of, now.arrays))
        )

    def changed_tensors(self, now: Snapshot) -> set[int] | None:
        """The places of those that have new data. None if anything else has changed."""
        if now.outline != self._outline or not self.has_arrays_of(now):
            return None
        pairs = enumerate(zip(now.tensors, self._storages, strict=True))
        return {i for i, (x, storage) in pairs if exact_of(x)._storage is not storage}

    def holds_for(self, now: Snapshot) -> bool:
        return self.changed_tensors(now) == set()


class _Contents(bytearray):
    """It compares with a buffer in place, and can be referred to weakly."""


# By the array's id, so that the plans for all input shapes share one copy.
_copies = WeakValueDictionary[int, _Contents]()


def _copy_of(array: Array) -> _Contents:
    data, known = _bytes_of(array), _copies.get(id(array))
    if known is None or known != data:
        known = _copies[id(array)] = _Contents(data)
    return known


def _bytes_of(array: Array) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
