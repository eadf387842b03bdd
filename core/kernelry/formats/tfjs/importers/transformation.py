"""Ops that reshape, pad and rearrange."""

import math
from collections.abc import Sequence

import numpy as np

from kernelry.engine.data.dims import Length
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.tfjs.importers.operands import ints, number, pairs
from kernelry.formats.tfjs.registry import imports
from kernelry.ops.arrangement import flip, pad, tril, triu
from kernelry.ops.manipulation import (
    broadcast_to,
    expand_dims,
    permute_dims,
    reshape,
    squeeze,
    tile,
)

imports("ExpandDims")(lambda x, axis: expand_dims(x, ints(axis)))
imports("Transpose")(lambda x, perm: permute_dims(x, ints(perm)))
imports("BroadcastTo")(lambda x, shape: broadcast_to(x, ints(shape)))
imports("Tile")(lambda x, counts: tile(x, ints(counts)))
imports("ReverseV2")(lambda x, axes: flip(x, axis=ints(axes)))
imports("Reverse")(lambda x, dims: flip(x, axis=np.flatnonzero(ints(dims)).tolist()))


@imports("Reshape")
def reshaped(x: Tensor, shape: Tensor) -> Tensor:
    lengths = ints(shape)
    if not x.size and 0 in lengths:
        # As in TensorFlow, -1 comes from the lengths other than 0, so an empty batch flattens.
        have, given = (math.prod(n for n in each if n > 0) for each in (x.shape, lengths))
        if lengths.count(-1) == 1 and have % given == 0:
            lengths[lengths.index(-1)] = have // given
    return reshape(x, lengths)


@imports("Squeeze")
def squeezed(x: Tensor, *, squeeze_dims: Sequence[int] = (), axis: Sequence[int] = ()) -> Tensor:
    return squeeze(x, axis or squeeze_dims or None)


def _for_each_axis(paddings: Tensor, x: Tensor) -> list[tuple[Length, Length]]:
    if paddings.size != 2 * x.ndim:
        raise ModelError(f"paddings {paddings.shape} must have a pair for each axis of {x.shape}.")
    return pairs(paddings)


@imports("Pad", "PadV2")
def padded(
    x: Tensor, paddings: Tensor, value: Tensor | None = None, *, constant_value: float = 0
) -> Tensor:
    fill = constant_value if value is None else number(value)
    return pad(x, _for_each_axis(paddings, x), constant_values=fill)


@imports("MirrorPad", only={"mode": ("REFLECT", "SYMMETRIC")})
def mirrored(x: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    return pad(x, _for_each_axis(paddings, x), mode.lower())


def cropped(x: Tensor, crops: Sequence[tuple[Length, Length]]) -> Tensor:
    """`x` without so many entries at the ends of the axes that follow the batch."""
    sides = list(zip(crops, x.shape[1:], strict=False))
    if any(sum(crop) > length for crop, length in sides):
        raise ModelError(f"crops {list(crops)} remove more than all of {x.shape}.")
    return x[(slice(None), *(slice(before, n - after) for (before, after), n in sides))]


@imports("SpaceToBatchND")
def space_to_batch(x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    block = ints(block_shape)
    count, rest = len(block), x.shape[1 + len(block) :]
    x = pad(x, [(0, 0), *pairs(paddings), *[(0, 0)] * len(rest)])
    coarse = [length // size for length, size in zip(x.shape[1:], block, strict=False)]
    split = [n for both in zip(coarse, block, strict=True) for n in both]
    y = reshape(x, (len(x), *split, math.prod(rest)))
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
    return reshape(permute_dims(y, order), (len(x) * math.prod(block), *coarse, *rest))


@imports("BatchToSpaceND")
def batch_to_space(x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    block = ints(block_shape)
    count, batch = len(block), len(x) // math.prod(block)
    coarse, rest = x.shape[1 : 1 + count], x.shape[1 + count :]
    y = reshape(x, (*block, batch, *coarse, math.prod(rest)))
    order = (count, *(axis for i in range(count) for axis in (count + 1 + i, i)), 2 * count + 1)
    fine = [length * size for length, size in zip(coarse, block, strict=True)]
    return cropped(reshape(permute_dims(y, order), (batch, *fine, *rest)), pairs(crops))


@imports("DepthToSpace", only={"data_format": ("NHWC", "NCHW")})
def depth_to_space(x: Tensor, *, block_size: int, data_format: str = "NHWC") -> Tensor:
    b = block_size
    if data_format == "NCHW":
        n, c, h, w = x.shape
        y = permute_dims(reshape(x, (n, b, b, c // b**2, h, w)), (0, 3, 4, 1, 5, 2))
        return reshape(y, (n, c // b**2, h * b, w * b))
    n, h, w, c = x.shape
    y = permute_dims(reshape(x, (n, h, w, b, c // b)), (0, 1, 3, 2, 4))
    return reshape(y, (n, h * b, w * b, c // b**2))


@imports("SpaceToDepth", only={"data_format": ("NHWC",)})
def space_to_depth(x: Tensor, *, block_size: int, data_format: str = "NHWC") -> Tensor:
    (n, h, w, c), b = x.shape, block_size
    y = permute_dims(reshape(x, (n, h // b, b, w // b, b * c)), (0, 1, 3, 2, 4))
    return reshape(y, (n, h // b, w // b, b * b * c))


@imports("MatrixBandPart")
def band(x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    below, above = (n if n >= 0 else max(x.shape) for n in (*ints(lower), *ints(upper)))
    return triu(tril(x, k=above), k=-below)
