"""Placing scratch buffers in one block of memory. Those never live at once share their bytes."""

from collections.abc import Sequence

from kernelry_cpu.program.jobs import round_up
from kernelry_cpu.program.views import Buffer
from kernelry_cpu.simd.targets import LINE_BYTES


class Arena:
    """`uses` has the scratch buffers of each step. Its size and offsets are in bytes."""

    def __init__(self, uses: Sequence[Sequence[Buffer]]) -> None:
        self.size = 0
        self.offsets: dict[Buffer, int] = {}
        last_use = {buffer: i for i, buffers in enumerate(uses) for buffer in buffers}
        live: list[tuple[int, int, Buffer]] = []
        for i, buffers in enumerate(uses):
            live = [placed for placed in live if last_use[placed[2]] >= i]
            for buffer in buffers:
                if buffer not in self.offsets:
                    self._place(buffer, live)

    def _place(self, buffer: Buffer, live: list[tuple[int, int, Buffer]]) -> None:
        """In the lowest gap that fits, which is the one most likely to be in the cache."""
        size = round_up(buffer.nbytes, LINE_BYTES)
        start = at = 0
        while at < len(live) and live[at][0] < start + size:
            start, at = live[at][1], at + 1
        live.insert(at, (start, start + size, buffer))
        self.offsets[buffer] = start
        self.size = max(self.size, start + size)
