"""Tensors whose data follows from free lengths alone: a shape, a range, a resize's indices."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from typing_extensions import override

from kernelry.engine.data.dims import Dim, Length, Numbers, current, dims_in, has_dims, map_dims
from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.spec import Shape, Spec
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ShapeError
from kernelry.engine.registry.backends import get_backend

# Shapes are short, so a larger tensor is data.
LONGEST_SHAPE = 64


class Table(Storage):
    """`make(*lengths)`, which is called for each run. To read it sooner fixes those lengths."""

    __slots__ = ("_last", "lengths", "make", "value")

    def __init__(self, make: Callable[..., Any], lengths: Shape, spec: Spec) -> None:
        self.spec, self.host, self.copies, self.aliases = spec, None, {}, None
        self.make, self.lengths = make, lengths
        # What stands for it in graphs.
        self.value: Any = None
        self._last: tuple[Numbers, Array] | None = None

    def array_for(self, lengths: Numbers) -> Array:
        if (last := self._last) is None or last[0] != lengths:
            last = self._last = lengths, _array(self.make, lengths, self.spec.dtype)
        return last[1]

    def converted(self, convert: Callable[[Dim], Length] = current) -> Storage:
        """With other lengths. If they are numbers, it is an ordinary storage."""
        if has_dims(lengths := map_dims(convert, self.lengths)):
            spec = Spec(map_dims(convert, self.spec.shape), self.spec.dtype)
            return table(self.make, lengths, spec)._storage
        array = self.array_for(lengths)
        return Storage(Spec(array.shape, array.dtype), array)

    @override
    def read(self) -> Array:
        return self.array_for(map_dims(int, self.lengths))

    fetch = read

    @override
    def items(self) -> list[Any]:
        if self.make is _vector:
            return list(self.lengths[self.spec.ndim + 1 :])
        if (
            self.spec.dtype.kind not in "iu"
            or has_dims(self.spec.shape)
            or self.spec.size > LONGEST_SHAPE
        ):
            return super().items()
        symbols = next(dims_in(self.lengths))._symbols
        text = f"f({', '.join(['{}'] * len(self.lengths))})"
        return [
            symbols.applied(partial(self._item, i), text, self.lengths)
            for i in range(self.spec.size)
        ]

    def _item(self, index: int, *lengths: int) -> int:
        return int(self.array_for(lengths).flat[index])


def _array(make: Callable[..., Any], lengths: Numbers, dtype: DType) -> Array:
    array = np.asarray(make(*lengths), dtype, order="C")
    array.setflags(write=False)
    return array


def table(make: Callable[..., Any], lengths: tuple[Any, ...], spec: Spec) -> Tensor:
    """`make(*lengths)` as a tensor of `spec`. Equal calls give one value in a graph."""
    if (dim := next(dims_in(lengths), None)) is None:
        array = _array(make, lengths, spec.dtype)
        return Tensor(Storage(Spec(array.shape, array.dtype), array), get_backend())
    if spec.nbytes > sys.maxsize:
        raise ShapeError(f"A tensor of {spec} would have more bytes than can be counted.")
    # As text too, since 1 and 1.0 are equal.
    key = make, lengths, spec, repr([n for n in lengths if type(n) is not Dim])
    return Tensor(dim._symbols.known.setdefault(key, Table(make, lengths, spec)), get_backend())


def places_of(*shape: int) -> Array:
    return np.arange(math.prod(shape)).reshape(shape)


def _vector(rank: int, *numbers: int) -> Array:
    return np.array(numbers[rank:], object).reshape(numbers[:rank])


def is_shape(storage: Storage) -> bool:
    """Whether it is a table whose elements are known as formulas."""
    return isinstance(storage, Table) and storage.make is _vector


def shape_tensor(lengths: Shape, dtype: DType, shape: Shape | None = None) -> Tensor:
    """Lengths as a vector, or in another `shape`."""
    shape = (len(lengths),) if shape is None else shape
    return table(_vector, (len(shape), *shape, *lengths), Spec(shape, dtype))


def listed(x: Tensor) -> list[Any]:
    """All elements, as Python numbers. A few integers may be Dims."""
    return x._storage.items()
