"""Products of bytes, to exact int32 sums.

    sum((a - zero) * b) + bias  =  sum(a * b) + (bias - zero * sum(b))

So the microkernel multiplies the bytes as they are, and the rest is where its accumulators start.
Where the dot instruction needs `a` in the other signedness, that moves `zero` by 128.
If `b` has zero points, they start `b_zero * sum(a - zero)` lower: a product with a column of ones.
A line of a panel has four terms. Past the depth they are 0, so what a row has there does no harm.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
from typing_extensions import override

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.epilogue import Destination
from kernelry_cpu.kernels.formula import COPY
from kernelry_cpu.kernels.products import gemm, tiling
from kernelry_cpu.kernels.products.arithmetic import ByteDot, Dot, Format, WideDot, fitted
from kernelry_cpu.kernels.products.packing import RightSide, panels_of
from kernelry_cpu.kernels.products.product import LeftSide, Product
from kernelry_cpu.kernels.reductions import choice
from kernelry_cpu.program.jobs import ceil_div, round_up
from kernelry_cpu.program.lengths import Numbers, may_pad
from kernelry_cpu.program.piecewise import Piecewise
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import Array, Shape, View
from kernelry_cpu.simd import dots
from kernelry_cpu.simd.elements import INT8, INT32
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Int
from kernelry_cpu.simd.vectors import Vec

QUAD = 4


@dataclass(frozen=True)
class IntegerGemm(gemm.Gemm):
    """Its tables are the zero point of `a` and the sums of the columns, if it needs those, and then
    the zero points of `b` and the sums of the rows, as [batch, rows], if it has those."""

    @override
    def _seeded(
        self, m: gemm.Code, place: gemm.Place, seeds: Pointer, rows: list[Int]
    ) -> list[Vec]:
        starts, f = super()._seeded(m, place, seeds, rows[:1]), seeds.f
        if len(m.tables) < 4:
            return starts * len(rows)
        places = range(0, self._width(f), f.lanes)
        masks = ((place.remaining - at).first_lanes() if self.ragged else None for at in places)
        zeros = [
            (m.tables[2] + (place.channel + at)).load(mask).astype(INT32)
            for at, mask in zip(places, masks, strict=True)
        ]
        first = m.tables[3] + place.batch * m.strides.sums_batch
        totals = [(first + row).broadcast() for row in rows]
        return [y - zero * total for total in totals for y, zero in zip(starts, zeros, strict=True)]

    @override
    def _seeds(self, f: Function, m: gemm.Code, place: gemm.Place) -> Pointer:
        if not m.tables:
            return super()._seeds(f, m, place)
        zero, seeds = m.tables[0].broadcast().astype(INT32), f.stack(self._width(f), INT32)
        if isinstance(self.dot, ByteDot) and self.dot.flips:
            zero += 128 if m.a.dtype.kind == "i" else -128
        sums = m.tables[1] + place.column_of_batch
        for at in range(0, self._width(f), f.lanes):
            mask = (place.remaining - at).first_lanes() if self.ragged else None
            bias = (m.bias + (place.channel + at)).load(mask)
            (seeds + at).store(bias - zero * (sums + at).load(mask))
        return seeds


def with_room_behind(program: Program, x: View | Piecewise) -> View:
    """A dense copy whose last row can be read up to a whole line of a panel."""
    out = program.new(x.shape, x.dtype)
    out.buffer.size += QUAD
    return elementwise.copy(program, out, x)


def multiply(
    program: Program,
    left: LeftSide,
    zero: View | None,
    right: RightSide,
    right_zeros: View | None,
    peak: float,
    bias: View,
    destination: Destination,
) -> None:
    """`peak` bounds the magnitudes in `right`."""
    target, is_signed = program.target, right.view.dtype.kind == "i"
    batch, taps, depth, columns = (right.shape[axis] for axis in right.perm)
    has_signed_rows = left.start.dtype.kind == "i"
    wanted = dots.sign_of_partner(target, is_signed, peak)
    flips = wanted is not None and wanted != has_signed_rows
    dot: Dot = WideDot(is_signed, has_signed_rows) if wanted is None else ByteDot(is_signed, flips)
    tile = fitted(tiling.choose_tile(target, INT32, left.rows, columns), target, dot, Format())
    width = tile.vectors * target.lanes
    shape = (batch, ceil_div(columns, width), taps, ceil_div(depth, QUAD), width)
    needs_sums = flips or zero is not None or right_zeros is not None
    panels, sums = (_weights if right.is_weight else _variable)(program, right, shape, needs_sums)
    tables: tuple[View, ...] = ()
    if needs_sums:
        tables = (zero or program.filled(0, left.start.dtype), sums)
    if right_zeros is not None:
        tables += (right_zeros, _row_sums(program, left, zero, (1, taps, depth, 1)))
        left = replace(left, strides=left.strides._replace(sums_batch=left.rows))
    if batch > 1:
        left = replace(left, strides=left.strides._replace(column_batch=columns))
    product = Product(left, panels, columns, tile, bias, destination, dot)
    replace(product, template=IntegerGemm, tables=tables).launch(program)


def _row_sums(program: Program, left: LeftSide, zero: View | None, shape: Shape) -> View:
    out = program.new((left.batch, left.rows), INT32)
    strides = left.strides._replace(out_batch=left.rows, out_row=1, channel_batch=0)
    ones = RightSide(program.filled(1, INT8, shape), True, shape, (0, 1, 2, 3))
    bias = program.filled(0, INT32, (1,))
    multiply(program, replace(left, strides=strides), zero, ones, None, 1, bias, Destination(out))
    return out


def _weights(program: Program, right: RightSide, shape: Shape, _: bool) -> tuple[View, View]:
    """One buffer has both, so that the weights are read only once."""
    size, count = math.prod(shape), shape[0] * right.shape[right.perm[3]]
    key = "quads", right.shape, right.perm, shape
    # A weight has no free lengths.
    convert = partial(_quads, right[2:4], cast(Numbers, shape))
    whole = program.laid_out(right.view, (size + count,), INT32, key, convert)
    return View.whole(whole.buffer, shape), whole.along(0, size, count)


def _quads(layout: tuple[Shape, Numbers], shape: Numbers, array: Array) -> Array:
    given = array.reshape(layout[0]).transpose(layout[1])
    batch, taps, depth, columns = given.shape
    lines = np.zeros((batch, taps, shape[3], columns, QUAD), given.dtype)
    for term in range(min(QUAD, depth)):
        part = given[:, :, term::QUAD]
        lines[:, :, : part.shape[2], :, term] = part
    result = panels_of(lines.view("<i4")[..., 0], [shape], INT32, batch * columns)
    result[math.prod(shape) :] = given.sum(axis=(1, 2), dtype=np.int32).ravel()
    return result


def _variable(
    program: Program, right: RightSide, shape: Shape, needs_sums: bool
) -> tuple[View, View]:
    given = elementwise.reshaped(program, right.view, right.shape).transposed(right.perm)
    (batch, count, taps, lines, width), (depth, columns) = shape, given.shape[2:]
    sums = program.new((batch, 1, 1, columns), INT32)
    if needs_sums:
        terms = choice.Terms(given.shape, INT32, [given], COPY.then("Cast", INT32))
        choice.reduce(program, "Sum", sums, terms, (1, 2))
    missing = (0, 0), (0, 0), (0, round_up(depth, QUAD) - depth), (0, count * width - columns)
    if may_pad(missing):
        given = elementwise.dense(
            program, elementwise.padded(program, given, missing, program.filled(0, given.dtype))
        )
    split = elementwise.reshaped(program, given, (batch, taps, lines, QUAD, count, width))
    quads = elementwise.stored(program, split.transposed((0, 4, 1, 2, 5, 3)))
    return View.whole(quads.buffer, shape)._replace(dtype=INT32), sums
