"""Writing rows into an array, or adding them to it, where it lies."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple

from typing_extensions import override

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.formula import COPY
from kernelry_cpu.program.jobs import MOVE_COST
from kernelry_cpu.program.lengths import Length, hint, same
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import FLOAT64, in_registers
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.loops import each_vector
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Condition, Int

# To follow a chain for each shorter row costs more than to widen all of the array.
_SHORTEST_CHAINED = 16


class Arguments(NamedTuple, Generic[Ptr, Word]):
    """`out` is [outer, entries, columns], and `updates` [outer, rows, columns]."""

    out: Ptr
    updates: Ptr
    indices: Ptr
    # For each entry its first update, and for each update the next one of its entry.
    chains: Ptr | None
    outer: Word
    entries: Word
    rows: Word
    columns: Word


_Code = Arguments[Pointer, Int]


@dataclass(frozen=True)
class Scatter(Template[Arguments[View, Length], _Code]):
    """One job. With chains, each entry is summed in float64 and rounded once."""

    add: bool

    @override
    def emit(self, f: Function, a: _Code, job: Int, thread: Int) -> None:
        if a.chains is not None:
            _link(f, a, a.chains)
        with f.loop(0, a.outer) as outer, f.loop(0, a.rows) as update:
            i, entry = update.index, a.indices[update.index]
            into = a.out + (outer.index * a.entries + entry) * a.columns
            rows = a.updates + outer.index * a.rows * a.columns

            def write(at: Int, mask: Condition | None) -> None:
                y = (rows + (i * a.columns + at)).load(mask)
                (into + at).store((into + at).load(mask) + y if self.add else y, mask)

            def add_chain(links: Pointer, at: Int, mask: Condition | None) -> None:
                def more(values: list[Any]) -> tuple[list[Any], Condition]:
                    link, total = values
                    total += (rows + (link * a.columns + at)).load(mask).astype(FLOAT64)
                    link = links[link]
                    return [link, total], link >= 0

                first: list[Any] = [i, (into + at).load(mask).astype(FLOAT64)]
                _, total = f.iterate(first, more)
                (into + at).store(total.astype(in_registers(a.out.dtype)), mask)

            if (chains := a.chains) is None:
                each_vector(f, a.columns, write)
            else:
                with f.when(chains[entry].equals(i)):
                    each_vector(f, a.columns, partial(add_chain, chains + a.entries))


def _link(f: Function, a: _Code, chains: Pointer) -> None:
    """Entries without an update are never touched, so the time does not grow with them."""
    with f.loop(0, a.rows) as update:
        chains[a.indices[update.index]] = -1
    with f.loop(0, a.rows) as update:
        i = a.rows - 1 - update.index
        chains[a.entries + i] = chains[a.indices[i]]
        chains[a.indices[i]] = i


def scatter(
    program: Program, out: View, axis: int, indices: View, updates: View, add: bool
) -> None:
    """All are dense and have elements. `indices` are words within range."""
    entries, count, columns = out.shape[axis], indices.size, math.prod(out.shape[axis + 1 :])
    may_drift = add and out.dtype.kind == "f" and out.dtype != FLOAT64 and not same(count, 1)
    if may_drift and hint(count) > hint(entries) and hint(columns) < _SHORTEST_CHAINED:
        wide = [program.new(x.shape, FLOAT64) for x in (out, updates)]
        for into, x in zip(wide, (out, updates), strict=True):
            elementwise.compute(program, into, COPY.then("Cast", FLOAT64), [x])
        scatter(program, wide[0], axis, indices, wide[1], add)
        elementwise.compute(program, out, COPY.then("Cast", out.dtype), [wide[0]])
        return
    chains = program.new((entries + count,), program.target.word) if may_drift else None
    views = (out, updates) if add else (out.as_bits(), updates.as_bits())
    lanes = program.target.lanes_for(FLOAT64.itemsize if may_drift else out.dtype.itemsize)
    program.launch(
        Scatter(add),
        Arguments(*views, indices, chains, math.prod(out.shape[:axis]), entries, count, columns),
        lanes=lanes if hint(columns) >= lanes else 1,
        jobs=1,
        cost=updates.size * MOVE_COST,
    )
