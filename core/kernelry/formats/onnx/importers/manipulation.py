"""Operators that rearrange elements."""

import math
from collections.abc import Sequence

from kernelry.engine.data.dims import Length
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.operands import Ints, ints
from kernelry.formats.onnx.registry import imports
from kernelry.ops import manipulation
from kernelry.ops.arguments import broadcast_shapes
from kernelry.ops.creation import arange
from kernelry.ops.elementwise import where

_BLOCK_ORDERS = {"mode": ("DCR", "CRD")}


@imports("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    lengths = [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(ints(shape))]
    if -1 in lengths and 0 in lengths and not allowzero:
        # An empty batch fits any length. Take the one that a batch of 1 would get.
        have, taken = (math.prod(n for n in each if n > 0) for each in (x.shape, lengths))
        lengths[lengths.index(-1)] = have // taken
    return manipulation.reshape(x, lengths)


@imports("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if not -x.ndim <= axis <= x.ndim:
        raise ModelError(f"axis {axis} is out of range for x {x.shape}.")
    return manipulation.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@imports("Squeeze")
def squeeze_by_attribute(x: Tensor, *, axes: Sequence[Length] = ()) -> Tensor:
    return manipulation.squeeze(x, axes or None)


@imports("Squeeze", since=13)
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return squeeze_by_attribute(x, axes=() if axes is None else ints(axes))


@imports("Unsqueeze")
def unsqueeze_by_attribute(x: Tensor, *, axes: Sequence[Length]) -> Tensor:
    return manipulation.expand_dims(x, axes)


@imports("Unsqueeze", since=13)
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return manipulation.expand_dims(x, ints(axes))


@imports("Transpose")
def transpose(x: Tensor, *, perm: Ints = ()) -> Tensor:
    return manipulation.permute_dims(x, perm or range(x.ndim)[::-1])


@imports("Concat")
def concat(first: Tensor, *rest: Tensor, axis: int) -> Tensor:
    # A cache whose depth the file leaves free starts with none, as ONNX Runtime allows.
    parts = [x for x in (first, *rest) if x.shape.count(0) < 2 or x.shape[axis]]
    return manipulation.concat(parts if any(x.size for x in parts) else [first, *rest], axis=axis)


@imports("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    both = {"x": x.shape, "shape": tuple(ints(shape))}
    return manipulation.broadcast_to(x, broadcast_shapes("Expand", both))


@imports("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    if repeats.size != x.ndim:
        raise ModelError(f"repeats has {repeats.size} entries, but x {x.shape} needs {x.ndim}.")
    return manipulation.tile(x, ints(repeats))


@imports("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonals = arange(x.shape[-1]) - arange(x.shape[-2])[:, None]
    edge = 0 if k is None else k.reshape(())
    return where(diagonals >= edge if upper else diagonals <= edge, x, x.dtype.type(0))


@imports("DepthToSpace", only=_BLOCK_ORDERS)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), block = x.shape, (blocksize, blocksize)
    depth = channels // blocksize**2
    split = (*block, depth) if mode == "DCR" else (depth, *block)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    y = transpose(manipulation.reshape(x, (batch, *split, height, width)), perm=order)
    return manipulation.reshape(y, (batch, depth, height * blocksize, width * blocksize))


@imports("SpaceToDepth", only=_BLOCK_ORDERS)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    y = manipulation.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    y = transpose(y, perm=(0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return manipulation.reshape(y, (batch, channels * blocksize**2, rows, columns))
