"""What happens to the result of a product or a window on its way to memory.

A short epilogue is written out for each accumulator. A long one is a pass of its own over results
that were just stored and are still in the cache: its code is written once, and several vectors
share the wait for each of its steps.
"""

from collections.abc import Sequence
from typing import Generic, Literal, NamedTuple

from kernelry_cpu.kernels.formula import Formula
from kernelry_cpu.program.lengths import Length
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.abi import Ptr, Word
from kernelry_cpu.simd.elements import DType
from kernelry_cpu.simd.loops import each_vector
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec

# An operand is one value, one for each channel, or shaped like the result.
OperandKind = Literal["scalar", "channel", "full"]
_FULL: OperandKind = "full"


class Output(NamedTuple, Generic[Ptr, Word]):
    """The arguments that all kernels with an epilogue have."""

    start: Ptr
    # The elements to skip after each row, as within a concatenation.
    gap: Word
    operands: Sequence[Ptr]


class Epilogue(NamedTuple):
    """A formula of a kernel's result, seen as [rows, channels]."""

    formula: Formula = Formula()
    kinds: tuple[OperandKind, ...] = ()
    # Whether a second pass is possible. It works in place, so the result must keep its size.
    may_wait: bool = True
    # The accumulators' dtype, if the result has another.
    raw: DType | None = None

    @property
    def is_short(self) -> bool:
        return self.formula.length <= 8 or not self.may_wait

    def apply(
        self, y: Vec, operands: Sequence[Pointer], at: Int, channel: Int, mask: Condition | None
    ) -> Vec:
        """`at` is the offset of `y` in the result."""
        loaded = [
            p.broadcast()
            if kind == "scalar"
            else (p + (at if kind == "full" else channel)).load(mask)
            for kind, p in zip(self.kinds, operands, strict=False)
        ]
        return self.formula.apply(loaded, y)

    def store(
        self,
        out: Pointer,
        y: Vec,
        operands: Sequence[Pointer],
        at: Int,
        channel: Int,
        mask: Condition | None,
    ) -> None:
        """An accumulator, finished or else for `second_pass`."""
        if self.is_short:
            out.store(self.apply(y, operands, at, channel, mask), mask)
        else:
            out.cast(y.dtype).store(y, mask)

    def second_pass(
        self,
        output: Output[Pointer, Int],
        rows: tuple[Int, Int],
        row_size: Int,
        start: Int,
        channel: Int,
        columns: Int,
        ragged: bool,
    ) -> None:
        """Apply a long epilogue to some stored columns, which begin at `start` in row 0."""
        if self.is_short:
            return
        f, count = columns.f, self.formula.interleave
        with f.loop(*rows, count) as block:
            # Rows past the end repeat the last one. All are read before any is written.
            picked = [(block.index + i).at_most(rows[1] - 1) for i in range(count)]
            starts = [start + row * row_size for row in picked]
            pairs = zip(starts, picked, strict=True)
            outs = [output.start + (at + row * output.gap) for at, row in pairs]

            def vectors(column: Int, mask: Condition | None) -> None:
                results = [
                    self.apply(
                        (out + column).cast(self.raw or out.dtype).load(mask),
                        output.operands,
                        at + column,
                        channel + column,
                        mask,
                    )
                    for at, out in f.interleaved(zip(starts, outs, strict=True))
                ]
                for out, y in zip(outs, results, strict=True):
                    (out + column).store(y, mask)

            if ragged:
                each_vector(f, columns, vectors)
            else:
                with f.loop(0, columns, f.lanes) as loop:
                    vectors(loop.index, None)


class Destination(NamedTuple):
    """Where a kernel's result goes, and through what. Under a long epilogue it keeps its dtype."""

    out: View
    epilogue: Epilogue = Epilogue()
    operands: tuple[View, ...] = ()

    @property
    def output(self) -> Output[View, Length]:
        return Output(self.out, self.out.row_gap, self.operands)

    def after_adding(self, earlier: View | None, dtype: DType) -> "Destination":
        """The same, for a kernel whose result must first be added to `earlier`."""
        if earlier is None:
            return self
        total = Formula().then("Add", dtype, ("operand", len(self.operands)))
        formula, kinds = self.epilogue.formula.fed_by(total), (*self.epilogue.kinds, _FULL)
        epilogue = Epilogue(formula, kinds, may_wait=self.out.dtype == dtype)
        return Destination(self.out, epilogue, (*self.operands, earlier))
