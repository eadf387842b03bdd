"""The right-hand side of a product, cut into panels as wide as the register tile."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from kernelry.graph import Value
from kernelry_cpu.aligned import aligned_empty
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.program import Program, ceil_div
from kernelry_cpu.kernels.views import Shape, View


class Matrices(NamedTuple):
    """A value that, under `shape` and then `perm`, is [batch, taps, depth, columns]."""

    value: Value
    shape: Shape
    perm: Shape


def packed(program: Program, matrices: Matrices, width: int, part_depth: int) -> Iterator[View]:
    """Each part of the depth as [batch, panels, taps, depth, width], with zeros past the end."""
    value, shape, perm = matrices
    batch, taps, depth, columns = (shape[axis] for axis in perm)
    outer, starts = (batch, ceil_div(columns, width), taps), range(0, depth, part_depth)
    parts: list[Shape] = [(*outer, min(part_depth, depth - start), width) for start in starts]
    if program.is_weight(value):
        key, convert = ("panels", shape, perm, parts[0]), partial(_pack_array, shape, perm, parts)
        whole = program.laid_out(value, (*outer, depth, width), key, convert).buffer
        for start, part in zip(starts, parts, strict=True):
            yield View.whole(whole, part)._replace(offset=math.prod(outer) * start * width)
    else:
        source = elementwise.reshaped(program, program[value], shape).transposed(perm)
        for start, part in zip(starts, parts, strict=True):
            yield _pack_view(program, source.along(2, start, part[3]), program.new(part))


def _pack_view(program: Program, source: View, panels: View) -> View:
    width, by_row = panels.shape[4], panels.transposed((0, 2, 3, 1, 4))
    whole, rest = divmod(source.shape[3], width)
    for start, count, used in ((0, whole, width), (whole, min(rest, 1), rest)):
        if count:
            into = by_row.along(3, start, count).along(4, 0, used)
            part = source.along(3, start * width, count * used)
            elementwise.copy(program, into, elementwise.reshaped(program, part, into.shape))
    if rest:
        # These lanes reach no result, but what the arena held may be denormal, which is slow.
        spare = by_row.along(3, whole, 1).along(4, rest, width - rest)
        elementwise.copy(program, spare, program.filled(0))
    return panels


def _pack_array(shape: Shape, perm: Shape, parts: list[Shape], array: Array) -> Array:
    remaining = array.reshape(shape).transpose(perm)
    result = unfilled = aligned_empty((sum(map(math.prod, parts)),))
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
