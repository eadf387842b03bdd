"""A bounded cache of what was built for one backend, one set of flags and one registry."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from kernelry.engine.execution.scope import current_scope, revision
from kernelry.engine.registry.backends import get_backend

Item = TypeVar("Item")


class PlanCache(Generic[Item]):
    """Keeps the `capacity` most recently used items."""

    def __init__(self, capacity: int = 64) -> None:
        self._capacity = capacity
        self._items: OrderedDict[tuple[object, Hashable], Item] = OrderedDict()
        self._building = threading.RLock()
        _caches.add(self)

    def get(self, key: Hashable, build: Callable[[], Item]) -> Item:
        token = revision.token
        full_key = (token, (key, get_backend(), current_scope().flags))
        try:
            self._items.move_to_end(full_key)
            return self._items[full_key]
        except KeyError:
            pass
        with self._building:
            if full_key in self._items:
                return self._items[full_key]
            item = self._items[full_key] = build()
            # Only now, so that the new item could take over the old ones' packed weights.
            for age, old in enumerate(reversed(list(self._items))):
                if age >= self._capacity or old[0] is not token:
                    del self._items[old]
            return item

    @property
    def lock(self) -> "threading.RLock":
        """Held while an item is built, and by whoever adds to an item."""
        return self._building

    def clear(self) -> None:
        with self._building:
            self._items.clear()


_caches: "WeakSet[PlanCache[Any]]" = WeakSet()


def _reset_locks() -> None:
    for cache in _caches:
        cache._building = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
