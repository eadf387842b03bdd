"""Which keys a query sees, for both kernels of attention."""

from typing import Generic, NamedTuple

from kernelry_cpu.simd.abi import Ptr, Word
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Int


class Reach(NamedTuple, Generic[Ptr, Word]):
    """The rarer operands of attention. Each may be absent."""

    # Words: how many keys are filled, for each of the batch.
    lengths: Ptr | None = None
    window: Word | None = None
    # One more score for each head.
    sinks: Ptr | None = None


class Span(NamedTuple):
    """The code for the keys of one of the batch."""

    reach: Reach[Pointer, Int]
    causal: bool
    filled: Int
    # The position of the first query.
    offset: Int

    @staticmethod
    def of(reach: Reach[Pointer, Int], causal: bool, batch: Int, queries: Int, keys: Int) -> "Span":
        if reach.lengths is None:
            return Span(reach, causal, keys, keys - queries)
        length = reach.lengths[batch].at_least(0)
        return Span(reach, causal, length.at_most(keys), length - queries)

    def start(self, query: Int) -> Int:
        if self.reach.window is None:
            return query.f.integer(0)
        return (query + 1 + self.offset - self.reach.window).at_least(0).at_most(self.stop(query))

    def stop(self, query: Int) -> Int:
        return (
            (query + 1 + self.offset).at_most(self.filled).at_least(0)
            if self.causal
            else self.filled
        )
