"""How a tensor lies in a buffer: row-major, and if packed, each row in whole vectors.

Packing pads the last axis up to a multiple of the vector width, so a packed kernel never has a
tail. Padding lanes hold anything; kernels that combine lanes must mask them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelry_gpu.limits import Tuning
from kernelry_gpu.pool import Pool

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
INT32, UINT8, UINT16, UINT32 = (np.dtype(name) for name in ("i4", "u1", "u2", "u4"))
# Up to this many elements, padding is too cheap to matter.
_ALWAYS_PACKED = 4096


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def row_length(shape: Shape) -> int:
    return shape[-1] if shape else 1


def padding_for(shape: Shape, dtype: DType, tuning: Tuning) -> int:
    """The lanes added to each row. Large tensors are left plain if padding would double them."""
    if not tuning.pack or dtype != FLOAT32:
        return 0
    length = row_length(shape)
    padding = -length % tuning.lanes
    wasteful = padding > length and stored_size(shape, padding) > _ALWAYS_PACKED
    return 0 if wasteful else padding


def stored_size(shape: Shape, padding: int) -> int:
    return math.prod(shape[:-1]) * (row_length(shape) + padding)


def pack(array: Array, padding: int) -> Array:
    if not padding:
        return array
    length = row_length(array.shape)
    packed = np.zeros((*array.shape[:-1], length + padding), array.dtype)
    packed[..., :length] = array
    return packed


def unpack(stored: Array, shape: Shape, padding: int) -> Array:
    length = row_length(shape)
    return stored.reshape(*shape[:-1], length + padding)[..., :length].reshape(shape)


@lru_cache(maxsize=4096)
def _strides(shape: Shape, pitch: int) -> Shape:
    strides = [1]
    for length in (pitch, *shape[-2:0:-1]):
        strides.append(strides[-1] * length)
    return tuple(strides[: len(shape)][::-1])


class Block:
    """The backend's handle. It has no shape, so a reshape that moves nothing can share it."""

    __slots__ = ("__del__", "__weakref__", "buffer", "nbytes", "padding", "stored_bytes")

    def __init__(self, shape: Shape, dtype: DType, padding: int) -> None:
        # A slot, so that each block has its own finalizer: `tuple` does nothing, and `borrow` sets
        # one that returns the buffer. Both run in C, since one in Python could swallow Ctrl-C.
        self.__del__: Callable[[], object] = tuple
        self.buffer: Any = None
        self.padding = padding
        # For kr.memory(), which counts neither padding nor the pool's rounding.
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.stored_bytes = stored_size(shape, padding) * dtype.itemsize

    def borrow(self, pool: Pool) -> None:
        loan = pool.take(self.stored_bytes)
        self.buffer, self.__del__ = loan[1], partial(pool.returned.append, loan)


@dataclass(slots=True)
class View:
    """Elements of a block. Strides and the offset count elements."""

    block: Block
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    # How far a kernel may run along the last axis: past its length only over padding lanes.
    room: int

    @staticmethod
    def of(block: Block, shape: Shape, dtype: DType) -> "View":
        """The whole block."""
        pitch = row_length(shape) + block.padding
        return View(block, dtype, shape, _strides(shape, pitch), 0, pitch)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its block, in row-major order."""
        block, itemsize = self.block, self.dtype.itemsize
        whole = _strides(self.shape, row_length(self.shape) + block.padding)
        return (
            self.offset == 0
            and self.size * itemsize == block.nbytes
            and stored_size(self.shape, block.padding) * itemsize == block.stored_bytes
            and all(
                n == 1 or a == b for n, a, b in zip(self.shape, self.strides, whole, strict=True)
            )
        )

    def broadcast(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self._keeping_rows(self.restrided(shape, (*[0] * (len(shape) - len(own)), *own)))

    def reshaped(self, shape: Shape) -> "View | None":
        """None if no strides can describe that. It is not empty."""
        runs: list[tuple[int, int]] = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if length > 1:
                is_joined = runs and runs[-1][1] == length * stride
                runs.append((length * runs.pop()[0] if is_joined else length, stride))
        strides, left, stride = [], 1, 1
        for length in reversed(shape):
            if left == 1 and length > 1:
                left, stride = runs.pop()
            if left % length:
                return None
            strides.append(stride)
            left, stride = left // length, stride * length
        return self._keeping_rows(self.restrided(shape, (*reversed(strides),)))

    def is_aligned(self, lanes: int) -> bool:
        """Whether each row is contiguous, and starts at a whole vector."""
        outer = (stride for n, stride in zip(self.shape[:-1], self.strides, strict=False) if n > 1)
        return self.strides[-1:] == (1,) and not any(n % lanes for n in (self.offset, *outer))

    def restrided(self, shape: Shape, strides: Shape, offset: int = 0) -> "View":
        """Other elements of the same block, with no claim on any padding."""
        return View(self.block, self.dtype, shape, strides, self.offset + offset, row_length(shape))

    def part(self, begin: Shape, shape: Shape, steps: Shape | None = None) -> "View":
        offset = sum(b * s for b, s in zip(begin, self.strides, strict=True))
        strides = self.strides
        if steps is not None:
            strides = tuple(s * step for s, step in zip(strides, steps, strict=True))
        return self._keeping_rows(self.restrided(shape, strides, offset))

    def permuted(self, axes: Shape) -> "View":
        shape, strides = (tuple(each[i] for i in axes) for each in (self.shape, self.strides))
        view = self.restrided(shape, strides)
        return self._keeping_rows(view) if axes[-1:] == (len(axes) - 1,) else view

    def _keeping_rows(self, view: "View") -> "View":
        if (view.shape[-1:], view.strides[-1:]) == (self.shape[-1:], self.strides[-1:]):
            view.room = self.room
        return view
