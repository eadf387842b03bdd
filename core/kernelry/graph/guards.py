"""The reads that a snapshot made, to be repeated with no Python loop.

While each still gives the very same object, a new snapshot would equal the old.
"""

from collections.abc import Callable, Collection, Sized
from itertools import chain
from operator import call, is_
from typing import Any


class Guards:
    def __init__(self) -> None:
        # False once something was read that may change while it stays the same object.
        self.suffice = True
        self._reads: list[Callable[[], Any]] = []
        self._answers: list[Any] = []
        self._sized: list[Sized] = []
        self._lengths: list[int] = []
        self._collections: list[Collection[Any]] = []
        self._items: list[Any] = []

    def read(self, read: Callable[[], Any]) -> Any:
        answer = read()
        self._reads.append(read)
        self._answers.append(answer)
        return answer

    def count(self, sized: Sized) -> None:
        self._sized.append(sized)
        self._lengths.append(len(sized))

    def listed(self, collection: Collection[Any]) -> list[Any]:
        items = list(collection)
        self.count(collection)
        self._collections.append(collection)
        self._items += items
        return items

    def hold(self) -> bool:
        try:
            if self._reads and not all(map(is_, map(call, self._reads), self._answers)):
                return False
            if self._sized and list(map(len, self._sized)) != self._lengths:
                return False
            items = self._collections and chain.from_iterable(self._collections)
            return self.suffice and (not items or all(map(is_, items, self._items)))
        except (AttributeError, RuntimeError, ValueError):  # it was deleted, or is being changed
            return False
