"""The right-hand side of a product, cut into panels as wide as the register tile."""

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
    """A value that, under `shape` and then `perm`, is [parts, batch, taps, depth, columns]."""

    value: Value
    shape: Shape
    perm: Shape


def packed(program: Program, matrices: Matrices, width: int) -> View:
    """[parts, batch, panels, taps, depth, width], with zeros past the last column."""
    value, shape, perm = matrices
    parts, batch, taps, depth, columns = (shape[axis] for axis in perm)
    packed_shape = (parts, batch, ceil_div(columns, width), taps, depth, width)
    if program.is_weight(value):
        convert = partial(_pack_array, shape, perm, packed_shape)
        return program.laid_out(value, packed_shape, ("panels", shape, perm, width), convert)
    source = elementwise.reshaped(program, program[value], shape).transposed(perm)
    panels, (whole, rest) = program.new(packed_shape), divmod(columns, width)
    by_row = panels.transposed((0, 1, 3, 4, 2, 5))
    for start, count, used in ((0, whole, width), (whole, min(rest, 1), rest)):
        part = source.along(4, start * width, count * used)
        into = by_row.along(4, start, count).along(5, 0, used)
        elementwise.copy(program, into, elementwise.reshaped(program, part, into.shape))
    # These lanes reach no result, but what the arena held may be denormal, which is slow.
    spare = by_row.along(4, whole, min(rest, 1)).along(5, rest, width - rest)
    elementwise.copy(program, spare, program.filled(0))
    return panels


def _pack_array(shape: Shape, perm: Shape, packed_shape: Shape, array: Array) -> Array:
    source, panels = array.reshape(shape).transpose(perm), aligned_empty(packed_shape)
    width = packed_shape[-1]
    whole, rest = divmod(source.shape[-1], width)
    split = source[..., : whole * width].reshape(*source.shape[:-1], whole, width)
    np.copyto(panels[:, :, :whole], split.transpose(0, 1, 4, 2, 3, 5))
    if rest:
        panels[:, :, whole, ..., :rest], panels[:, :, whole, ..., rest:] = source[..., -rest:], 0
    return panels
