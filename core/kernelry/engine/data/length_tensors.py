"""Tensors of shapes with free lengths, and the arithmetic on them that exporters spell out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from typing_extensions import override

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import Array, DType, float16
from kernelry.engine.data.lengths import Length, has_lengths, lengths_in, with_numbers
from kernelry.engine.data.spec import Inputs, Shape, Spec, each_input, map_inputs
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.routing import Request
from kernelry.engine.registry.backends import get_backend

# Shapes are short, so a larger result is data.
_MAX_ELEMENTS = 64


class Lengths(Storage):
    """Whole numbers, of which some are a `Length`, in an array of objects."""

    __slots__ = ("items",)

    def __init__(self, items: Array, dtype: DType) -> None:
        super().__init__(Spec(items.shape, dtype), None)
        self.items = items

    @override
    def fetch(self) -> Array:
        next(lengths_in(tuple(self.items.flat))).tape.give_up()

    def filled(self, numbers: Sequence[int]) -> Array:
        """The data, given the numbers in the tape's slots."""
        items = with_numbers(tuple(self.items.flat), numbers)
        return np.array(items, self.spec.dtype).reshape(self.spec.shape)


class Table(Lengths):
    """An array that a function makes from the lengths in `items`."""

    __slots__ = ("_make",)

    def __init__(self, make: Callable[..., Array], lengths: Shape, spec: Spec) -> None:
        super().__init__(np.fromiter(lengths, object), spec.dtype)
        self._make, self.spec = make, spec

    @override
    def filled(self, numbers: Sequence[int]) -> Array:
        return np.asarray(self._make(*with_numbers(tuple(self.items), numbers)), self.spec.dtype)


def table(make: Callable[..., Array], lengths: Shape, spec: Spec) -> Tensor:
    """`make(*lengths)` as a tensor of `spec`. If some are free, it is made once they are known."""
    if has_lengths(lengths):
        return Tensor(Table(make, lengths, spec), get_backend())
    return as_tensor("table", np.asarray(make(*lengths), spec.dtype))


def shape_tensor(lengths: Shape, dtype: DType) -> Tensor:
    """A shape as a vector."""
    return lengths_tensor(np.fromiter(lengths, object), dtype)


def listed(x: Tensor) -> list[Any]:
    """All elements, as Python numbers."""
    storage = x._storage
    return (storage.items if type(storage) is Lengths else x.numpy()).ravel().tolist()


def lengths_tensor(items: Array, dtype: DType) -> Tensor:
    """`items` is an array of objects: ints and free lengths."""
    if not has_lengths(tuple(items.flat)):
        return as_tensor(
            "Shape", items.tolist() if items.size else np.empty(items.shape, dtype), dtype
        )
    most = 1 << np.finfo(dtype).nmant + 1 if dtype.kind == "f" else np.iinfo(dtype).max
    if not all(-most - (dtype.kind == "i") <= item <= most for item in items.flat):
        raise OverflowError(f"a length does not fit {dtype}")
    return Tensor(Lengths(items, dtype), get_backend())


def _sliced(x: Array, begin: Shape, size: Shape, strides: Shape) -> Array:
    for axis, (first, count, step) in enumerate(zip(begin, size, strides, strict=True)):
        x = x.take(np.arange(count) * step + first, axis)
    return x


def _each(function: Callable[[Any, Any], Any]) -> Any:
    return np.frompyfunc(function, 2, 1)


# Each takes its kernel's inputs, then its attributes.
_KERNELS: dict[str, Callable[..., Any]] = {
    "Reshape": lambda x, shape: x.reshape(shape),
    "Transpose": lambda x, perm: x.transpose(perm),
    "Concat": lambda tensors, axis: np.concatenate(tensors, axis),
    "GatherV2": lambda x, indices, axis: x.take(indices.astype(np.int64), axis),
    "Slice": _sliced,
    "Cast": lambda x, dtype: x,
    "Select": lambda condition, a, b: np.where(condition.astype(bool), a, b),
    "Add": _each(lambda a, b: a + b),
    "Sub": _each(lambda a, b: a - b),
    "Multiply": _each(lambda a, b: a * b),
    "FloorDiv": _each(lambda a, b: a // b),
    "Mod": _each(lambda a, b: a % b),
    "Equal": _each(lambda a, b: a == b),
    "NotEqual": _each(lambda a, b: a != b),
    "Less": _each(lambda a, b: a < b),
}


def computed(request: Request, storages: Inputs) -> Tensor | None:
    """The result of a call on constants and `Lengths`, if it is of this kind."""
    name, (shape, dtype) = request.op.name, request.outputs[0]
    # Lengths may be cast to floats, as for a Range's limit, but are not computed with as such.
    if name not in _KERNELS or dtype.kind not in ("if" if name == "Cast" else "ib"):
        return None
    if dtype == float16 or any(x.spec.dtype.kind == "f" for x in each_input(storages)):
        return None
    specs = (*(storage.spec for storage in each_input(storages)), *request.outputs)
    if any(has_lengths(spec.shape) or spec.size > _MAX_ELEMENTS for spec in specs):
        return None
    if any(isinstance(storage, Table) for storage in each_input(storages)):
        return None
    arrays = map_inputs(_items, storages)
    result = _KERNELS[name](*arrays.values(), **request.attrs)
    if type(result) is Length or not isinstance(result, np.ndarray):
        result = np.fromiter([result], object)
    return lengths_tensor(result.reshape(shape), dtype)


def _items(storage: Storage) -> Array:
    return storage.items if type(storage) is Lengths else storage.read().astype(object)


def require_numbers(storage: Storage) -> None:
    """Give up the tape of any free length in the shape or the data."""
    if isinstance(storage, Lengths):
        storage.fetch()
    for length in lengths_in(storage.spec.shape):
        length.tape.give_up()
