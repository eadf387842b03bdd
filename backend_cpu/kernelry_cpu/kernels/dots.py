"""Products with too few columns to fill a vector. Their vectors lie along the depth instead."""

from dataclasses import dataclass

from kernelry_cpu.kernels.gemm import Descent, Gemm, Place, Range
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.targets import Tile
from kernelry_cpu.simd.values import Condition, Int, Pointer, Vec

TILE = Tile(8, 1)


@dataclass(frozen=True)
class Dots(Gemm):
    """A panel is one column, and `ragged` says that a tap's depth ends in part of a vector."""

    def _width(self, f: Function) -> int:
        return 1

    def _seeds(self, f: Function, a: Arguments, place: Place) -> Pointer:
        seeds = f.stack(f.lanes)
        seeds.store((a.bias + place.channel).load(f.integer(1).first_lanes()))
        return seeds

    def _accumulate(
        self, f: Function, depth: Int, sources: list[Pointer], pace: Int, tile: Descent
    ) -> Descent:
        def add(at: Int, sums: list[Vec], mask: Condition | None) -> list[Vec]:
            weights, pairs = (tile.panel + at).load(mask), zip(sources, sums, strict=True)
            return [(row + at).load(mask).multiply_add(weights, total) for row, total in pairs]

        whole = depth // f.lanes * f.lanes
        with f.loop(0, whole, f.lanes, tile.sums, may_skip=True) as loop:
            loop.values = add(loop.index, loop.values, None)
        sums = loop.values
        if self.ragged:
            sums = add(whole, sums, (depth - whole).first_lanes())
        return Descent(tile.panel + depth, tile.ahead, sums)

    def _finish(
        self, f: Function, a: Arguments, sums: list[Vec], rows: list[Int], place: Place
    ) -> None:
        totals, first_lane = f.stack(len(sums)), f.integer(1).first_lanes()
        for i, total in enumerate(sums):
            (totals + i).store_first(total.across_lanes(Vec.__add__))
        with f.loop(rows[0], rows[-1] + 1) as row:
            y, at = (
                (totals + (row.index - rows[0])).broadcast(),
                place.start + row.index * a.out_row,
            )
            out = a.out + (at + row.index * a.out_gap)
            out.store_first(self.tail.apply(y, a.tail, at, place.channel, first_lane))

    def _finish_panel(self, f: Function, a: Arguments, rows: Range, place: Place) -> None:
        """Nothing is left to do: `_finish` loops over the whole tail."""
