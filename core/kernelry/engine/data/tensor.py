"""The array type."""

import operator
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from typing_extensions import override

import kernelry  # the operators reach the ops: the one import against the layers' direction
from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.storage import Absent, Storage
from kernelry.engine.errors import ArgumentError, DTypeError, ShapeError, TraceError, choices
from kernelry.engine.execution.scope import current_scope
from kernelry.engine.numpy_spellings import MissingAttributes
from kernelry.engine.registry.backends import device_of

Operator = Callable[["Tensor", Any], "Tensor"]
Method = Callable[..., "Tensor"]
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
# What NumPy's functions pass to the methods of the same name, if only as None.
_UNLESS_NONE = ("out", "dtype")
# While this holds a function, it gets each tensor that is about to be assigned to.
assignments = ContextVar["Callable[[Tensor], None] | None"]("assignments", default=None)


def _operator(name: str, reflected: bool = False) -> Operator:
    def method(self: "Tensor", other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        function = getattr(kernelry, name)
        return function(other, self) if reflected else function(self, other)

    return method


def _operators(name: str) -> tuple[Operator, Operator, Operator]:
    """The plain, the reflected and the in-place operator."""

    def in_place(self: "Tensor", other: Any) -> "Tensor":
        return self._update(name, getattr(kernelry, name)(self, other))

    return _operator(name), _operator(name, True), in_place


def _method(name: str, *positional: str) -> Method:
    """Function `name` as a method that also takes these keywords by position, as NumPy's does."""

    def method(self: "Tensor", *args: Any, **given: Any) -> Any:
        if len(args) > len(positional):
            raise TypeError(f"{name}: by position, it takes only {positional}. Use keywords.")
        given.update(zip(positional, args, strict=False))
        options = {
            "correction" if key == "ddof" else key: value
            for key, value in given.items()
            if key not in _UNLESS_NONE or value is not None
        }
        return getattr(kernelry, name)(self, **options)

    method.__doc__ = f"`kr.{name}` of this tensor."
    return method


class Tensor(MissingAttributes):
    """An n-dimensional array that behaves as a value. Make one with `kr.asarray`."""

    __slots__ = ("__weakref__", "_device", "_storage")
    # Makes `array + tensor` a Tensor.
    __array_priority__ = 100

    def __init__(self, storage: Storage, device: str) -> None:
        self._storage = storage
        self._device = device

    @staticmethod
    def _from_nested(op: str, data: Any, dtype: DType | None) -> "Tensor":
        return kernelry.ops.creation.stack_nested(op, data, dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The length of each axis: an int, or a `kr.graph.Dim` while a free axis is traced."""
        return self._storage.spec.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements, as a NumPy dtype."""
        return self._storage.spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._storage.spec.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._storage.spec.size

    @property
    def nbytes(self) -> int:
        """The bytes that one copy of the elements takes."""
        return self._storage.spec.nbytes

    @property
    def device(self) -> str:
        """The backend, such as "gpu" or "gpu:1", that was current or asked for when it was made."""
        return self._device

    @property
    def T(self) -> "Tensor":
        """This tensor with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> "Tensor":
        """This tensor with its last two axes swapped."""
        return kernelry.matrix_transpose(self)

    @property
    def real(self) -> "Tensor":
        """The real part of each element."""
        return kernelry.real(self)

    @property
    def imag(self) -> "Tensor":
        """The imaginary part of each element."""
        return kernelry.imag(self)

    def item(self) -> Any:
        """The only element, as a Python number."""
        self._leave_tapes()
        return self._number()

    def _number(self) -> Any:
        if self.size != 1:
            raise ShapeError(
                f"A tensor of shape {self.shape} is not one number. Reduce or index it first."
            )
        return self._all_digits().item()

    def _all_digits(self) -> Array:
        """The data that Python and NumPy get. A Python float has more of it than its dtype."""
        return self.numpy()

    def _is_differentiated(self) -> bool:
        tapes = current_scope().interceptors
        return bool(tapes) and any(self._storage in getattr(tape, "watched", ()) for tape in tapes)

    def _leave_tapes(self) -> None:
        if self._is_differentiated():
            warnings.warn(
                "grad: a tensor that is being differentiated became a Python number, so its "
                "gradient stops here. Use kernelry's functions in place of math's, or "
                "kr.stop_gradient(x) if a constant is what you mean.",
                stacklevel=3,
            )

    def tolist(self) -> Any:
        """The data as nested lists of Python numbers."""
        self._leave_tapes()
        return self._all_digits().tolist()

    def copy(self) -> "Tensor":
        """The same value, to assign to without changing this tensor. No data is copied."""
        return Tensor(self._storage, self._device)

    def astype(self, dtype: Any, *, copy: bool = True) -> "Tensor":
        """`kr.astype` of this tensor."""
        return kernelry.astype(self, dtype, copy=copy)

    def reshape(self, *shape: Any, order: str = "C") -> "Tensor":
        """Takes a tuple, or the lengths one by one."""
        if order != "C":
            raise ArgumentError(f"Reshape: order is {order!r}. Use 'C', and transpose for 'F'.")
        return kernelry.reshape(self, shape[0] if len(shape) == 1 else shape)

    def flatten(self) -> "Tensor":
        """The elements along one axis, in row-major order."""
        return self.reshape(self.size)

    def transpose(self, *axes: Any) -> "Tensor":
        """Takes a tuple, or the axes one by one. With none, it reverses them."""
        order = axes[0] if len(axes) == 1 else axes or None
        return kernelry.permute_dims(self, range(self.ndim)[::-1] if order is None else order)

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> "Tensor":
        """Running sums along `axis`, or else over the flattened tensor."""
        x = self.flatten() if axis is None else self
        return kernelry.cumulative_sum(x, axis=axis, dtype=dtype)

    def cumprod(self, axis: int | None = None, dtype: Any = None) -> "Tensor":
        """Running products along `axis`, or else over the flattened tensor."""
        x = self.flatten() if axis is None else self
        return kernelry.cumulative_prod(x, axis=axis, dtype=dtype)

    def swapaxes(self, first: int, second: int) -> "Tensor":
        """This tensor with two axes swapped."""
        axes = dict.fromkeys(
            kernelry.ops.arguments.normalize_axis("swapaxes", i, self.ndim) for i in (first, second)
        )
        return kernelry.moveaxis(self, list(axes), list(axes)[::-1])

    ravel = flatten
    sum, prod = _method("sum", "axis", "dtype"), _method("prod", "axis", "dtype")
    mean, std, var = _method("mean", "axis"), _method("std", "axis"), _method("var", "axis")
    max, argmax = _method("max", "axis"), _method("argmax", "axis")
    min, argmin = _method("min", "axis"), _method("argmin", "axis")
    all, any = _method("all", "axis"), _method("any", "axis")
    squeeze, argsort = _method("squeeze", "axis"), _method("argsort", "axis")
    clip, round, conj = _method("clip", "min", "max"), _method("round", "decimals"), _method("conj")

    def numpy(self) -> Array:
        """The data as a read-only array. `numpy.array(x)` gives a writable copy."""
        return self._storage.read().view()

    def to_numpy(self) -> Array:
        """`numpy.asarray(x)`, under the name by which matplotlib knows a table from a list."""
        return np.asarray(self)

    def to_device(self, device: str, /, *, stream: None = None) -> "Tensor":
        """The same value, with a copy placed on backend `device`."""
        if stream is not None:
            raise ArgumentError(f"to_device: stream is {stream!r}, but there are no streams.")
        target = device_of(device)
        if not isinstance(self._storage, Absent):
            self._storage.handle_on(target)
        return Tensor(self._storage, target.name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._is_differentiated():
            raise TraceError(
                f"grad: this {self._storage.spec} tensor is being differentiated, and turning it "
                "into a NumPy array or an op's fixed number would drop its gradient. Use "
                "kernelry's functions (kr.stack for a list of tensors), or x.numpy() to get a "
                "constant."
            )
        return np.array(self._all_digits(), dtype, copy=copy)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ArgumentError(
                f"Unknown Array API version {api_version!r}. {choices(api_version, API_VERSIONS)}"
            )
        return kernelry

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        # Some consumers ignore the read-only mark, so they share the data only on request.
        array = self.numpy() if copy is False else np.array(self.numpy())
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return array.__dlpack__(**{key: v for key, v in options.items() if v is not None})

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the host, whichever backend holds the data

    def __deepcopy__(self, memo: object = None) -> "Tensor":
        return self.copy()

    __copy__ = copy

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return kernelry.asarray, (self.numpy(),)

    def _dispose(self) -> None:
        message = "was disposed. Call kr.dispose only after a tensor's last use."
        self._storage = Absent(self._storage.spec, ArgumentError, message)

    def _update(self, op: str, result: "Tensor") -> "Tensor":
        """Take the value of `result`. Other tensors and graphs keep the old storage."""
        if result.shape != self.shape:
            raise ShapeError(
                f"{op}: a result of shape {result.shape} does not fit in place into {self.shape}. "
                "Use the plain operator."
            )
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise DTypeError(
                f"{op}: a result of dtype {result.dtype} does not fit in place into {self.dtype}. "
                "Use the plain operator."
            )
        if (note := assignments.get()) is not None:
            note(self)
        self._storage = kernelry.astype(result, self.dtype)._storage
        return self

    def __bool__(self) -> bool:
        return bool(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        self._leave_tapes()
        return float(self._number())

    def __complex__(self) -> complex:
        self._leave_tapes()
        return complex(self._number())

    @override
    def __format__(self, spec: str) -> str:
        return format(self._number(), spec) if spec else str(self)

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise DTypeError(f"A {self._storage.spec} tensor is no index. Use a 0-d integer.")
        return operator.index(self._number())

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("A 0-d tensor has no length. Use float(x) or int(x) for its value.")
        return self.shape[0]  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    @override
    def __repr__(self) -> str:
        if isinstance(self._storage, Absent):
            return f"Tensor(<{self._storage.spec}, no data>)"
        values = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        shape = f", shape={self.shape}" if self.size == 0 else ""
        return f"Tensor({values}{shape}, dtype={self.dtype}, device={self.device!r})"

    def __getitem__(self, index: Any) -> "Tensor":
        return kernelry.ops.subscripts.getitem(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        kernelry.ops.subscripts.setitem(self, index, value)

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._number(), ndigits)

    def __neg__(self) -> "Tensor":
        return kernelry.negative(self)

    def __pos__(self) -> "Tensor":
        return kernelry.positive(self)

    def __invert__(self) -> "Tensor":
        return kernelry.bitwise_invert(self)

    def __abs__(self) -> "Tensor":
        return kernelry.abs(self)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
