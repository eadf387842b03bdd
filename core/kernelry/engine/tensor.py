"""The array type."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import kernelry  # the operators reach the ops: the one import against the layers' direction
from kernelry.engine.backends import device_of
from kernelry.engine.dtypes import Array, DType
from kernelry.engine.errors import ArgumentError, DTypeError, ShapeError
from kernelry.engine.spec import Shape
from kernelry.engine.storage import Absent, Storage

Operator = Callable[["Tensor", Any], "Tensor"]


def _operator(name: str, reflected: bool = False) -> Operator:
    def method(self: "Tensor", other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        function = getattr(kernelry, name)
        return function(other, self) if reflected else function(self, other)

    return method


class Tensor:
    """An n-dimensional array that behaves as a value. Make one with `kr.asarray`."""

    __slots__ = ("__weakref__", "_device", "_storage")
    # Makes `array + tensor` a Tensor.
    __array_priority__ = 100

    def __init__(self, storage: Storage, device: str) -> None:
        self._storage = storage
        self._device = device

    @property
    def shape(self) -> Shape:
        return self._storage.spec.shape

    @property
    def dtype(self) -> DType:
        return self._storage.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self._storage.spec.shape)

    @property
    def size(self) -> int:
        return self._storage.spec.size

    @property
    def device(self) -> str:
        """The backend that was current, or was asked for, when this tensor was made."""
        return self._device

    def numpy(self) -> Array:
        """The data as a read-only array. `numpy.array(x)` gives a writable copy."""
        return self._storage.read().view()

    def to_device(self, device: str, /) -> "Tensor":
        """The same value, with a copy placed on backend `device`."""
        target = device_of(device)
        if not isinstance(self._storage, Absent):
            self._storage.handle_on(target)
        return Tensor(self._storage, device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return kernelry.asarray, (self.numpy(),)

    def _dispose(self) -> None:
        message = "was disposed. Call kr.dispose only after a tensor's last use."
        self._storage = Absent(self._storage.spec, ArgumentError, message)

    def _scalar(self) -> Any:
        if self.size != 1:
            raise ShapeError(
                f"A tensor of shape {self.shape} is not one number. Reduce or index it first."
            )
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self._scalar())

    def __int__(self) -> int:
        return int(self._scalar())

    def __float__(self) -> float:
        return float(self._scalar())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise DTypeError(f"A {self._storage.spec} tensor is no index. Use a 0-d integer.")
        return operator.index(self._scalar())

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("A 0-d tensor has no length. Use float(x) or int(x) for its value.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        if isinstance(self._storage, Absent):
            return f"Tensor(<{self._storage.spec}, no data>)"
        values = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, dtype={self.dtype}, device={self.device!r})"

    def __getitem__(self, index: Any) -> "Tensor":
        return kernelry.ops.indexing.getitem(self, index)

    def __neg__(self) -> "Tensor":
        return kernelry.negative(self)

    def __abs__(self) -> "Tensor":
        return kernelry.abs(self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
