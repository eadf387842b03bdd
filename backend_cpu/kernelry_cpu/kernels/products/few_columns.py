"""Products with too few columns to fill a vector. Their vectors lie along the depth instead."""

from dataclasses import dataclass

from typing_extensions import override

from kernelry_cpu.kernels.products.gemm import Code, Gemm, Place, Range
from kernelry_cpu.kernels.products.microkernel import Prefetch
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.targets import Tile
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec

TILE = Tile(8, 1)
# In elements: how far ahead to prefetch at most.
_FARTHEST = 2048


@dataclass(frozen=True)
class FewColumns(Gemm):
    """A panel is one column."""

    # Whether a tap's depth ends in part of a vector.
    ragged_depth: bool = False

    @override
    def _width(self, f: Function) -> int:
        return 1

    @override
    def _seeds(self, f: Function, m: Code, place: Place) -> Pointer:
        seeds = f.stack(f.lanes, m.bias.dtype)
        seeds.store((m.bias + place.channel).load(f.integer(1).first_lanes()))
        return seeds

    @override
    def _accumulate(
        self, sums: list[Vec], rows: list[Pointer], panel: Pointer, depth: Int, prefetch: Prefetch
    ) -> tuple[list[Vec], Pointer]:
        def add(at: Int, sums: list[Vec], mask: Condition | None) -> list[Vec]:
            weights, pairs = (panel + at).load(mask), zip(rows, sums, strict=True)
            for row in rows if self.rows == "strided" else ():
                (row + (at + lead)).prefetch(2)
            return [(row + at).load(mask).multiply_add(weights, total) for row, total in pairs]

        # Short rows side by side hide their order from the processor, so ask for the next tile's.
        f, lead = panel.f, (depth * TILE.rows).at_most(_FARTHEST)
        whole = depth // f.lanes * f.lanes
        with f.loop(0, whole, f.lanes, sums, may_skip=True) as loop:
            loop.values = add(loop.index, loop.values, None)
        if self.ragged_depth:
            return add(whole, loop.values, (depth - whole).first_lanes()), prefetch.ahead
        return loop.values, prefetch.ahead

    @override
    def _store(self, f: Function, m: Code, sums: list[Vec], rows: list[Int], place: Place) -> None:
        totals, first_lane = f.stack(len(sums), sums[0].dtype), f.integer(1).first_lanes()
        for i, total in enumerate(sums):
            (totals + i).store_first(total.across_lanes(Vec.__add__))
        with f.loop(rows[0], rows[-1] + 1) as row:
            y = (totals + (row.index - rows[0])).broadcast()
            at = place.start + row.index * m.strides.out_row
            out = m.output.start + (at + row.index * m.output.gap)
            out.store_first(
                self.epilogue.apply(y, m.output.operands, at, place.channel, first_lane)
            )

    @override
    def _finish_panel(self, f: Function, m: Code, rows: Range, place: Place) -> None:
        """Nothing is left to do: `_store` applies even a long epilogue."""
