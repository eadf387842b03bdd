"""Writing into a tensor's array where nothing could tell that from making a new one.

Reference counts are the proof. Whatever can see the data holds the storage, or its array, or
the array that owns the memory, which is the `base` of every NumPy view. `write` tries in turn:

    in place      the tensor alone holds its Draft, and nothing was derived from that
    a new Draft   around the same memory: the old storage dies, with its copies and cache entries
    a copy        something else sees the memory

Another thread may pick the storage up between the count and the write. So `host` is None from
before the count until after the write, and such a reader waits in `fetch`.
"""

from sys import getrefcount
from threading import RLock
from types import SimpleNamespace
from typing import Any
from weakref import getweakrefcount

import numpy as np
from typing_extensions import override

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor

# The count of an attribute that nothing else holds. That of a local variable changed in 3.14.
_probe = SimpleNamespace(held=object())
_ALONE = getrefcount(_probe.held)


class Draft(Storage):
    """The host data of a tensor that has been assigned to."""

    __slots__ = ("lock", "view", "writable")

    def __init__(self, spec: Spec, array: Array) -> None:
        self.view, self.lock = array.view(), RLock()
        # By address, so that it adds to no count and the array's owner can stay read-only.
        layout = array.__array_interface__
        layout["data"] = layout["data"][0], False
        self.writable = np.asarray(SimpleNamespace(__array_interface__=layout))
        super().__init__(spec, self.view)

    @override
    def fetch(self) -> Array:
        with self.lock:
            return self.view


def write(x: Tensor, index: Any, value: Any) -> None:
    """NumPy's `x[index] = value`, for a value that needs no cast. If that raises, `x` is intact."""
    if not (_write_alone(x, index, value) or (_renew(x) and _write_alone(x, index, value))):
        array = np.array(x._storage.read())
        array[index] = value
        array.setflags(write=False)
        x._storage = Draft(x._storage.spec, array)


def _write_alone(x: Tensor, index: Any, value: Any) -> bool:
    """Says whether it wrote."""
    draft = x._storage
    if type(draft) is not Draft:
        return False
    with draft.lock:
        try:
            draft.host = None
            # The storage comes first: who lets go of it earlier has left a trace for the rest.
            if (
                getrefcount(x._storage) == _ALONE + 1
                and x._storage is draft
                and getweakrefcount(draft) == 1  # in `storage.live`
                and not (draft.copies or draft.aliases or getweakrefcount(draft.view))
                and getrefcount(draft.view) == getrefcount(draft.view.base) == _ALONE
            ):
                draft.writable[index] = value
                return True
            return False
        finally:
            draft.host = draft.view


def _renew(x: Tensor) -> bool:
    """Gives `x` a new Draft around its memory, if that is NumPy's own and no file's or bytes'."""
    storage = x._storage
    if type(storage) not in (Storage, Draft) or getrefcount(x._storage) != _ALONE + 1:
        return False
    owner = storage.read().view().base
    if type(owner) is not np.ndarray or not owner.flags.owndata or getweakrefcount(owner):
        return False
    x._storage = Draft(storage.spec, storage.read())
    return True
