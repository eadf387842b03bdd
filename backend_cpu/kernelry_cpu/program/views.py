"""Strided views of a program's buffers. Sizes, offsets and strides count elements."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from kernelry_cpu.program.lengths import Length, divides, hint, is_free, is_one, same
from kernelry_cpu.simd.elements import FLOAT32, FLOAT64, UINT8, UINT16, DType

Array: TypeAlias = NDArray[Any]
Shape = tuple[Length, ...]
# A length, and each of some views' stride.
Axis = tuple[Length, Shape]
_MOVED_AS = {dtype.itemsize: dtype for dtype in (UINT8, UINT16, FLOAT32, FLOAT64)}


@dataclass(eq=False)
class Buffer:
    """Scratch memory or an output, unless it has a `value` or a `literal`."""

    size: Length
    dtype: DType
    # A graph's input or constant, and perhaps the key and function of another layout of it.
    value: Any = None
    layout: tuple[Hashable, Callable[[Array], Array]] | None = None
    literal: Array | None = None
    # A loop's moving buffer has no memory of its own. In each turn it lies within one of these.
    targets: "list[Buffer] | None" = None

    @property
    def nbytes(self) -> Length:
        return self.size * self.dtype.itemsize

    @property
    def is_given(self) -> bool:
        return self.value is not None or self.literal is not None


@lru_cache(maxsize=1024)
def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Length = 0

    @staticmethod
    def whole(buffer: Buffer, shape: Shape) -> "View":
        return View(buffer, buffer.dtype, shape, dense_strides(shape))

    def strided(self, shape: Shape, strides: Shape, further: Length = 0) -> "View":
        """Another walk through the same buffer, from `further` elements on."""
        return View(self.buffer, self.dtype, shape, strides, self.offset + further)

    def as_bits(self) -> "View":
        """For a kernel that only moves elements, so that one serves all types of a size."""
        dtype = _MOVED_AS[self.dtype.itemsize]
        return View(self.buffer, dtype, self.shape, self.strides, self.offset)

    @property
    def size(self) -> Length:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        if same(self.strides, wanted := dense_strides(self.shape)):
            return True
        axes = zip(self.shape, self.strides, wanted, strict=True)
        return self.size == 0 or all(
            same(have, need) or is_one(length) for length, have, need in axes
        )

    @property
    def has_even_rows(self) -> bool:
        """Whether the last axis is contiguous, and one stride leads from each row to the next."""
        rows = (
            self if self.is_dense else self.reshaped((self.size // self.shape[-1], self.shape[-1]))
        )
        return rows is self or (rows is not None and (rows.strides[1] == 1 or rows.shape[1] == 1))

    @property
    def row_gap(self) -> Length:
        """For a view that `has_even_rows`: the elements between one row and the next."""
        for length, stride in zip(self.shape[-2::-1], self.strides[-2::-1], strict=True):
            if hint(length) > 1 or length > 1:
                return stride - self.shape[-1]
        return 0

    def coincides_with(self, other: "View") -> bool:
        """Whether each element is at the same address in both."""
        if not same(
            (self.buffer, self.offset, self.shape), (other.buffer, other.offset, other.shape)
        ):
            return False
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(same(a, b) or n == 1 for n, a, b in axes)

    def transposed(self, perm: Sequence[int]) -> "View":
        shape, strides = (tuple(old[axis] for axis in perm) for old in (self.shape, self.strides))
        return self.strided(shape, strides)

    def sliced(self, begin: Shape, size: Shape, steps: Shape | None = None) -> "View":
        further = sum(b * s for b, s in zip(begin, self.strides, strict=True))
        steps = steps or (1,) * len(size)
        strides = tuple(stride * step for stride, step in zip(self.strides, steps, strict=True))
        return self.strided(size, strides, further)

    def along(self, axis: int, start: Length, length: Length) -> "View":
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.strided(shape, self.strides, start * self.strides[axis])

    def leading(self, dropped: int) -> "View":
        """Where each row or matrix starts: the view without its last `dropped` axes."""
        return self.strided(self.shape[:-dropped], self.strides[:-dropped])

    def broadcast(self, shape: Shape) -> "View":
        axes = zip(self.shape, self.strides, shape[len(shape) - len(self.shape) :], strict=True)
        own = [stride if (is_free(n) and n is to) or n != 1 else 0 for n, stride, to in axes]
        return self.strided(shape, (*[0] * (len(shape) - len(self.shape)), *own))

    def reshaped(self, shape: Shape) -> "View | None":
        """None where the elements would have to move."""
        if self.is_dense:
            return self.strided(shape, dense_strides(shape))
        # Each run of evenly spaced elements can be divided into new axes, but never straddled.
        runs = [(length, steps[0]) for length, steps in merged_axes(self.shape, [self])]
        strides: list[Length] = []
        length: Length = 1
        stride: Length = 0
        for wanted in reversed(shape):
            if is_one(length) and not is_one(wanted):
                length, stride = runs.pop()
            if not divides(wanted, length):
                return None
            strides.append(stride)
            length, stride = length // wanted, stride * wanted
        return self.strided(shape, tuple(reversed(strides)))


def merged_axes(shape: Shape, views: Sequence[View]) -> list[Axis]:
    """The fewest axes that walk the views in step."""
    axes: list[Axis] = []
    by_axis = zip(*[view.strides for view in views], strict=True)
    for length, strides in zip(shape, by_axis, strict=True):
        if same(length, 1):
            continue
        if axes and same(axes[-1][1], tuple([stride * length for stride in strides])):
            length *= axes.pop()[0]
        axes.append((length, strides))
    return axes
