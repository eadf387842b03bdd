"""The largest entries of long rows, as a detector picks them, without sorting the rest."""

import math

from kernelry.engine.data.tensor import Tensor
from kernelry.ops import reduction
from kernelry.ops.arrangement import pad
from kernelry.ops.creation import arange
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import reshape
from kernelry.ops.sorting import argsort, sort, take_along_axis

_MIN_BLOCK = 8


def largest(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Along the last axis, in falling order, and their positions. Equal ones keep their order."""
    length = x.shape[-1]
    rows, shape = reshape(x, (math.prod(x.shape[:-1]), length)), (*x.shape[:-1], count)
    # A power of two, which long rows often divide into with no padding.
    block = 1 << (math.isqrt(length // max(count, 1)) * 3 // 4).bit_length()
    if block < _MIN_BLOCK or x.dtype.kind != "f" or not x.size * count:
        values, indices = _leaders(rows, count)
        return reshape(values, shape), reshape(indices, shape)
    # The winners all lie in the blocks with the largest maxima, so only those are sorted.
    if length % block:
        rows = pad(rows, [(0, 0), (0, -length % block)], constant_values=-math.inf)
    blocks, per_row = reshape(rows, (-1, block)), rows.shape[1] // block
    maxima = reshape(reduction.max(blocks, axis=1), (-1, per_row))
    best = sort(argsort(maxima, descending=True)[:, :count])
    candidates = take(blocks, best + arange(len(rows))[:, None] * per_row, axis=0)
    values, places = _leaders(reshape(candidates, (len(rows), -1)), count)
    indices = take_along_axis(best, places // block) * block + places % block
    return reshape(values, shape), reshape(indices, shape)


def _leaders(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    order = argsort(rows, descending=True)[:, :count]
    return take_along_axis(rows, order), order
