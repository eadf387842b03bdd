"""Buffers for the intermediate results of plans."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from kernelry_gpu.layout import Block, power_of_two

if TYPE_CHECKING:
    from kernelry_gpu.runtime import Runtime


@dataclass(eq=False)
class Slot:
    size: int
    buffer: Any


class Scratch:
    """Plans never overlap in the queue, so all share its buffers."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._slots = WeakValueDictionary[tuple[int, int], Slot]()

    def assign(self, launches: Sequence[Sequence[Any]], external: Container[Block]) -> list[Slot]:
        """Give each other block among the launches' arguments a buffer, until its last launch."""
        uses = [
            dict.fromkeys(
                x for x in arguments if type(x) is Block and x.buffer is None and x not in external
            )
            for arguments in launches
        ]
        remaining = Counter(block for blocks in uses for block in blocks)
        slots, free, held = list[Slot](), list[Slot](), dict[Block, Slot]()
        for blocks in uses:
            for block in (block for block in blocks if block not in held):
                # Powers of two, so that plans for different shapes ask for the same sizes.
                size = min(power_of_two(block.stored_bytes), self._runtime.limits.largest_buffer)
                # Of the smallest that fit, the one freed last, which may still be in a cache.
                # A small block that lives long would keep a far larger slot from a large one.
                fitting = [slot for slot in reversed(free) if size <= slot.size <= 4 * size]
                if fitting:
                    held[block] = min(fitting, key=lambda slot: slot.size)
                    free.remove(held[block])
                else:
                    held[block] = self._slot(size, sum(slot.size == size for slot in slots))
                    slots.append(held[block])
                block.buffer = held[block].buffer
            remaining.subtract(list(blocks))
            free += [held.pop(block) for block in blocks if not remaining[block]]
        return slots

    def _slot(self, size: int, ordinal: int) -> Slot:
        slot = self._slots.get((size, ordinal))
        if slot is None:
            slot = self._slots[size, ordinal] = Slot(size, self._runtime.new_buffer(size))
        return slot
