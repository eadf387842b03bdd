"""Placing scratch buffers in one block of memory. Those never live at once share their bytes.

Free sizes are placed by their hints. That says which buffer lies above which, and each then starts
at the highest end of those below it, which is right for any lengths.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from graphlib import TopologicalSorter
from itertools import pairwise

from kernelry_cpu.program.jobs import round_up
from kernelry_cpu.program.lengths import Length, hint, is_free, larger
from kernelry_cpu.program.views import Buffer
from kernelry_cpu.simd.targets import LINE_BYTES


class Arena:
    """`uses` has the scratch buffers of each step. Its size and offsets are in bytes."""

    def __init__(self, uses: Sequence[Sequence[Buffer]]) -> None:
        self.size: Length = 0
        self.offsets: dict[Buffer, Length] = {}
        last_use = {buffer: i for i, buffers in enumerate(uses) for buffer in buffers}
        has_free = any(is_free(buffer.size) for buffer in last_use)
        below = {buffer: list[Buffer]() for buffer in last_use if has_free}
        live: list[tuple[int, int, Buffer]] = []
        for i, buffers in enumerate(uses):
            live = [placed for placed in live if last_use[placed[2]] >= i]
            for buffer in buffers:
                if buffer not in self.offsets:
                    at = self._place(buffer, live)
                    for (*_, lower), (*_, upper) in pairwise(
                        live[max(at - 1, 0) : at + 2] if below else ()
                    ):
                        below[upper].append(lower)
        if below:
            self._stack(below)

    def _place(self, buffer: Buffer, live: list[tuple[int, int, Buffer]]) -> int:
        """In the lowest gap that fits, which is the one most likely to be in the cache."""
        size = round_up(hint(buffer.nbytes), LINE_BYTES) or LINE_BYTES * is_free(buffer.size)
        start = at = 0
        while at < len(live) and live[at][0] < start + size:
            start, at = live[at][1], at + 1
        live.insert(at, (start, start + size, buffer))
        self.offsets[buffer] = start
        self.size = max(self.size, start + size)
        return at

    def _stack(self, below: dict[Buffer, list[Buffer]]) -> None:
        ends: dict[Buffer, Length] = {}
        for buffer in TopologicalSorter(below).static_order():
            self.offsets[buffer] = _highest(ends[lower] for lower in below[buffer])
            ends[buffer] = self.offsets[buffer] + round_up(buffer.nbytes, LINE_BYTES)
        self.size = _highest(ends.values())


def _highest(ends: Iterable[Length]) -> Length:
    """In one order, so that layers which repeat share their formulas."""
    return reduce(larger, sorted(dict.fromkeys(ends), key=hint, reverse=True) or [0])
