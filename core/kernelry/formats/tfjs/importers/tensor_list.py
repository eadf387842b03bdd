"""A tensor list or a tensor array, as a value: a write gives a new one.

Its elements are the `rows` of one tensor, except those that were `written` at an index that is
known while tracing, which may have any shape. Only the first form can pass through a loop's kernel
or take an index that is data. An element that was never written is zeros, as in TensorFlow.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from typing_extensions import override

from kernelry.engine.data.dims import Dim, Length
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import count_steps
from kernelry.formats.program import Container, described
from kernelry.formats.tfjs.importers.operands import from_start, ints, known_integer
from kernelry.graph.tracing import constant_storage
from kernelry.ops.arrangement import stack
from kernelry.ops.creation import arange, zeros
from kernelry.ops.indexing import scatter, take
from kernelry.ops.manipulation import concat


@dataclass(frozen=True, eq=False)
class TensorList(Container):
    dtype: DType
    size: Length
    # That of an element, if the model gives all of it.
    declared: Shape | None = None
    # Whether it is meant to be written past its end, so that an index must be read.
    grows: bool = False
    rows: Tensor | None = None
    written: Mapping[int, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.size < 0:
            raise ModelError(f"a list cannot have {self.size} elements.")

    @override
    def __str__(self) -> str:
        return f"a list of {self.size} {self.dtype} tensors"

    @property
    def is_blank(self) -> bool:
        return self.rows is None and not self.written

    def holding(self, rows: Tensor) -> Self:
        """With these elements in place of its own."""
        if not self._checked(rows).ndim:
            raise ModelError("a scalar has no rows to make a list of.")
        return replace(self, size=rows.shape[0], rows=rows, written={})

    def expecting(self, shape: Shape | None) -> Self:
        return self if shape is None else replace(self, declared=shape)

    def stacked(self, element: Shape | None = None) -> Tensor:
        """`element` is the shape of those that were never written."""
        if self.written:
            return self._stack(self.elements())
        if self.rows is not None:
            return self.rows
        return zeros(
            (self.size, *(self._element() if element is None else element)), dtype=self.dtype
        )

    def elements(self) -> list[Tensor]:
        count_steps(self.size - len(self.written))
        return [self.at(index) for index in range(self.size)]

    def at(self, index: Length) -> Tensor:
        if not 0 <= index < self.size:
            raise ModelError(f"index {index} is not within {self}.")
        if self.written and int(index) in self.written:
            return self.written[int(index)]
        return zeros(self._element(), dtype=self.dtype) if self.rows is None else self.rows[index]

    def get(self, index: Tensor) -> Tensor:
        index = index.reshape(())
        if known_integer(index) is None and self._is_uniform(self._element()):
            return take(self.stacked(), from_start(index), axis=0)
        return self.at(*ints(index))

    def gather(self, indices: Tensor) -> Tensor:
        if self._are_all(indices):
            return self.stacked()
        if self.written and indices.size:
            return self._stack([self.at(index) for index in ints(indices)])
        rows = self.resized(0).stacked(self._element()) if self.written else self.stacked()
        return take(rows, from_start(indices), axis=0)

    def put(self, places: Sequence[Length], items: Sequence[Tensor]) -> Self:
        """It grows as needed, as in TF.js."""
        new = dict(zip(map(int, places), map(self._checked, items), strict=True))
        if min(new, default=0) < 0:
            raise ModelError(f"index {min(new)} is not within {self}.")
        end = max(new, default=-1) + 1
        room = self.resized(end) if end > self.size else self
        return replace(room, written={**self.written, **new})

    def set(self, index: Tensor, item: Tensor) -> Self:
        index = index.reshape(())
        known = known_integer(index)
        is_open = known is None or (isinstance(known, Dim) and 0 <= known < self.size)
        if is_open and self._takes_any_index(self._checked(item).shape):
            return self.holding(scatter(self.stacked(item.shape), from_start(index), item))
        return self.put(ints(index), [item])

    def scatter(self, indices: Tensor, rows: Tensor) -> Self:
        if indices.ndim != 1 or indices.shape != self._checked(rows).shape[:1]:
            raise ModelError(f"indices {indices.shape} must have one for each row of {rows.shape}.")
        if indices.size >= self.size and self.holding(rows)._are_all(indices):
            return self.holding(rows)
        if constant_storage(indices) is None and self._takes_any_index(rows.shape[1:]):
            return self.holding(scatter(self.stacked(rows.shape[1:]), from_start(indices), rows))
        count_steps(indices.size)
        return self.put(ints(indices), [*rows])

    def resized(self, size: Length) -> Self:
        rows = self.rows
        if rows is not None and size > self.size:
            rows = concat([rows, zeros((size - self.size, *rows.shape[1:]), dtype=self.dtype)])
        elif rows is not None:
            rows = rows[:size]
        written = {index: x for index, x in self.written.items() if index < size}
        return replace(self, size=size, rows=rows, written=written)

    def _checked(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or x.dtype != self.dtype:
            raise ModelError(f"{described(x)} cannot go into {self}.")
        return x

    def _element(self) -> Shape:
        for x in self.written.values():
            return x.shape
        if self.rows is not None:
            return self.rows.shape[1:]
        if self.declared is None and self.size != 0:
            raise ModelError(f"it reads {self} that has no elements written and no shape given.")
        return self.declared or ()

    def _is_uniform(self, shape: Shape) -> bool:
        fits = self.rows is None or self.rows.shape[1:] == shape
        return fits and all(x.shape == shape for x in self.written.values())

    def _takes_any_index(self, shape: Shape) -> bool:
        return not self.grows and self.size != 0 and self._is_uniform(shape)

    def _are_all(self, indices: Tensor) -> bool:
        """Whether they are known to count its elements. Equal ranges of free lengths are one."""
        if (storage := constant_storage(indices)) is None or indices.shape != (self.size,):
            return False
        counted = arange(self.size, dtype=indices.dtype)
        return storage is counted._storage or ints(indices) == ints(counted)

    def _stack(self, items: Sequence[Tensor]) -> Tensor:
        for x in items:
            if x.shape != items[0].shape:
                raise ModelError(
                    f"elements of the shapes {items[0].shape} and {x.shape} cannot be stacked."
                )
        return stack(items)
