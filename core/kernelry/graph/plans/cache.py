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
Place = tuple[object, Hashable]


class PlanCache(Generic[Item]):
    """Keeps the `capacity` most recently used items."""

    def __init__(self, capacity: int = 64) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Place, Item] = OrderedDict()
        self._building = threading.RLock()
        _caches.add(self)

    def get(self, key: Hashable, build: Callable[[], Item]) -> Item:
        if (item := self.find(place := self.place_of(key))) is None:
            with self._building:
                if (item := self.find(place)) is None:
                    self.put(place, item := build())
        return item

    @staticmethod
    def place_of(key: Hashable) -> Place:
        return revision.token, (key, get_backend(), current_scope().flags)

    def find(self, place: Place) -> Item | None:
        try:
            self._items.move_to_end(place)
            return self._items[place]
        except KeyError:
            return None

    def put(self, place: Place, item: Item) -> None:
        """Under `lock`. Old items go only now, so that this one could take over their weights."""
        self._items[place] = item
        for age, old in enumerate(reversed(list(self._items))):
            if age >= self._capacity or old[0] is not place[0]:
                del self._items[old]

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
