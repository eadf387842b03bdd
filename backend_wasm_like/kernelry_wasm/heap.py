"""Handing out ranges of the linear memory."""

from bisect import bisect_left
from collections import deque
from functools import partial

ALIGNMENT = 64


class Block:
    """A range of the linear memory, and the backend's handle. It is freed when it is dropped.

    It holds an address and no view, so it stays valid when the memory grows or moves.
    """

    __slots__ = ("__del__", "__weakref__", "address", "nbytes")

    def __init__(self, address: int, nbytes: int, dropped: deque[tuple[int, int]]) -> None:
        self.address, self.nbytes = address, nbytes
        # This can run on any thread, at any moment, so it only leaves a note. It is not written
        # in Python, where it could swallow Ctrl-C.
        self.__del__ = partial(dropped.append, (address, nbytes))


class Heap:
    """First fit over `start` to `end`, with neighbouring free ranges joined."""

    def __init__(self, start: int, end: int) -> None:
        self._start, self._end = start, end
        self._free = [(start, end)]
        self._dropped: deque[tuple[int, int]] = deque()

    def allocate(self, nbytes: int) -> Block | None:
        """None if no free range is large enough."""
        self._collect()
        size = _rounded(nbytes)
        for i, (start, end) in enumerate(self._free):
            if end - start >= size:
                self._free[i : i + 1] = [(start + size, end)] if end - start > size else []
                return Block(start, nbytes, self._dropped)
        return None

    def bytes_in_use(self) -> int:
        return sum(end - start for start, end in self.ranges_in_use())

    def ranges_in_use(self) -> list[tuple[int, int]]:
        self._collect()
        edges = [self._start, *(edge for free in self._free for edge in free), self._end]
        return [pair for pair in zip(edges[::2], edges[1::2], strict=True) if pair[0] < pair[1]]

    def _collect(self) -> None:
        free = self._free
        while self._dropped:
            start, nbytes = self._dropped.popleft()
            end = start + _rounded(nbytes)
            first = last = bisect_left(free, (start, end))
            if last < len(free) and free[last][0] == end:
                end, last = free[last][1], last + 1
            if first and free[first - 1][1] == start:
                start, first = free[first - 1][0], first - 1
            free[first:last] = [(start, end)]


def _rounded(nbytes: int) -> int:
    return max(1, -(-nbytes // ALIGNMENT)) * ALIGNMENT
