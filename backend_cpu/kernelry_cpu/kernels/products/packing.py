"""The right-hand side of a product, cut into panels as wide as the register tile.

With a width of 4, a matrix of 2 by 6 becomes two panels, each of which is read in order:

    a b c d e f         a b c d  g h i j    e f 0 0  k l 0 0
    g h i j k l

A weight is packed once, on the host. Anything else is packed by steps of the program.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import numpy as np

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.program.alignment import aligned_empty
from kernelry_cpu.program.jobs import ceil_div
from kernelry_cpu.program.lengths import Length, Numbers, is_free, smaller
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import Array, Shape, View
from kernelry_cpu.simd.elements import DType


class RightSide(NamedTuple):
    """A view that, under `shape` and then `perm`, is [batch, taps, depth, columns]."""

    view: View
    is_weight: bool
    shape: Shape
    perm: Numbers
    # For weights that are kept in "float16" or "bfloat16", or that are bytes and taken as "int32".
    encoding: str = ""


_ENCODERS: dict[str, Callable[[Array], Array]] = {
    "bfloat16": lambda array: array.view(np.uint32) >> 16,
    "int32": lambda array: array.view("<i4"),
}


def packed(
    program: Program, right: RightSide, dtype: DType, width: int, part_depth: Length
) -> Iterator[View]:
    """Each part of the depth as [batch, panels, taps, depth, width], with zeros past the end."""
    view, is_weight, shape, perm, encoding = right
    batch, taps, depth, columns = (shape[axis] for axis in perm)
    outer = batch, ceil_div(columns, width), taps
    starts = [i * part_depth for i in range(ceil_div(depth, part_depth))]
    parts: list[Shape] = [(*outer, smaller(part_depth, depth - start), width) for start in starts]
    if is_weight:
        key = ("panels", shape, perm, parts[0], encoding)

        def convert(array: Array) -> Array:
            array = _ENCODERS.get(encoding, np.asarray)(array)
            # A weight has no free lengths.
            sizes = cast(list[Numbers], parts)
            return panels_of(array.reshape(shape).transpose(perm), sizes, dtype)

        whole = program.laid_out(view, (*outer, depth, width), dtype, key, convert).buffer
        for start, part in zip(starts, parts, strict=True):
            yield View.whole(whole, part)._replace(offset=math.prod(outer) * start * width)
    else:
        with program.hoisting(view):
            source = elementwise.reshaped(program, view, shape).transposed(perm)
        for start, part in zip(starts, parts, strict=True):
            panels = program.new(part, dtype)
            with program.hoisting(view):
                _pack_view(program, source.along(2, start, part[3]), panels)
            yield panels


def _pack_view(program: Program, source: View, panels: View) -> None:
    width, by_row = panels.shape[4], panels.transposed((0, 2, 3, 1, 4))
    if is_free(columns := source.shape[3]):  # there may be no whole panel, or no other
        paddings = (0, 0), (0, 0), (0, 0), (0, panels.shape[1] * width - columns)
        filled = elementwise.padded(program, source, paddings, program.filled(0, source.dtype))
        source = elementwise.dense(program, filled)
    whole, rest = divmod(source.shape[3], width)
    for start, count, used in ((0, whole, width), (whole, int(rest > 0), rest)):
        if count:
            into = by_row.along(3, start, count).along(4, 0, used)
            part = source.along(3, start * width, count * used)
            elementwise.copy(program, into, elementwise.reshaped(program, part, into.shape))
    if rest:
        # These lanes reach no result, but what the arena held may be denormal, which is slow.
        spare = by_row.along(3, whole, 1).along(4, rest, width - rest)
        elementwise.copy(program, spare, program.filled(0, spare.dtype))


def panels_of(remaining: Array, parts: list[Numbers], dtype: DType, spare: int = 0) -> Array:
    """From [batch, taps, depth, columns], with room for `spare` elements at the end."""
    result = unfilled = aligned_empty((sum(map(math.prod, parts)) + spare,), dtype)[0]
    for part in parts:
        source, remaining = np.split(remaining, [part[3]], axis=2)
        flat, unfilled = np.split(unfilled, [math.prod(part)])
        panels, width = flat.reshape(part), part[4]
        whole, rest = divmod(source.shape[3], width)
        split = source[..., : whole * width].reshape(*source.shape[:3], whole, width)
        panels[:, :whole] = split.transpose(0, 3, 1, 2, 4)
        if rest:
            panels[:, whole, ..., :rest], panels[:, whole, ..., rest:] = source[..., -rest:], 0
    return result
