"""From arrays, lists and numbers to tensors."""

from typing import Any

import numpy as np
from typing_extensions import override

from kernelry.engine.data import dtypes
from kernelry.engine.data.dims import Dim
from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.storage import Lent, Storage
from kernelry.engine.data.tables import table
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, DTypeError, KernelryError, ShapeError, TraceError
from kernelry.engine.execution.scope import current_scope
from kernelry.engine.registry.backends import current_device, get_backend

PYTHON_NUMBERS = frozenset({bool, int, float, complex, Dim})
PYTHON_DEFAULTS = {dtypes.float64: dtypes.float32, dtypes.complex128: dtypes.complex64}


class StandIn:
    """Another library's array, inside `jit`. Ops take it as a tensor; any other use raises."""

    __slots__ = ("_kind", "_tensor")

    def __init__(self, tensor: Tensor, kind: type) -> None:
        self._tensor, self._kind = tensor, kind

    @property  # type: ignore[misc]
    @override
    def __class__(self) -> type:
        return self._kind  # so that `isinstance` takes the branch that the array would

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tensor, name) if name in ("shape", "ndim") else self._refuse()

    def _refuse(self, *_: object) -> Any:
        raise TraceError(f"jit: a {self._kind.__name__} is being traced. Convert it by kr.asarray.")

    __bool__ = __eq__ = __ne__ = __hash__ = _refuse


def as_tensor(op: str, data: Any, dtype: DType | None = None) -> Tensor:
    """`data` itself if it is a Tensor, else a copy of it with `dtype`. Errors name `op`."""
    if isinstance(data, Tensor):
        return data
    if type(data) is StandIn:
        return data._tensor if dtype is None else data._tensor.astype(dtype)
    if type(data) is Dim:
        return table(int, (data,), Spec((), dtypes.int64 if dtype is None else dtype))
    if isinstance(data, list | tuple) and _holds_tensors(data):
        return Tensor._from_nested(op, data, dtype)
    try:
        array = np.array(data, order="C")
        if dtype is None:
            dtype = dtypes.as_dtype(op, array.dtype)
            if _only_python_numbers(data):
                dtype = PYTHON_DEFAULTS.get(dtype, dtype)
        elif array.dtype.kind not in "biufc" and not _only_python_numbers(data):
            dtypes.as_dtype(op, array.dtype)
        if array.dtype.kind == "c" and dtype.kind not in "cb":
            raise TypeError("that would drop the imaginary part")
        if array.dtype is not dtype:
            with np.errstate(all="ignore"):
                # From `data` again, so that a Python int out of range is refused, not wrapped.
                array = np.array(data, dtype, order="C")
    except KernelryError:
        raise
    except OverflowError as error:
        raise ArgumentError(f"{op}: {error}. Use a wider dtype.") from None
    except TypeError as error:
        raise DTypeError(f"{op}: cannot convert to {dtype}: {error}.") from None
    except ValueError as error:
        raise ShapeError(f"{op}: cannot make an array of the data: {error}") from None
    return borrow(op, array)


def borrow(op: str, array: Array, kind: type[Storage] = Storage) -> Tensor:
    """A tensor over `array`, copied only if its layout requires it. Nobody may write to it."""
    dtype = dtypes.as_dtype(op, array.dtype)
    host = np.asarray(array, dtype, order="C")
    host = host.view() if host.flags.aligned else host.copy()
    host.setflags(write=False)
    return Tensor(kind(Spec(host.shape, dtype), host), get_backend())


def lend(op: str, data: Any) -> Any:
    """Spare an array its copy, for an op whose result shares no memory with its inputs.

    A trace would keep the array, and a device may read it after the op has returned.
    """
    if type(data) is not np.ndarray or current_scope().interceptors:
        return data
    return borrow(op, data, Lent) if current_device().host_memory else data


def _holds_tensors(data: list[Any] | tuple[Any, ...], depth: int = 64) -> bool:
    kinds = set(map(type, data))
    if any(issubclass(kind, Tensor) for kind in kinds):
        return True
    # A list that contains itself is left for NumPy to refuse.
    nested = depth > 0 and any(issubclass(kind, list | tuple) for kind in kinds)
    return nested and any(_holds_tensors(x, depth - 1) for x in data if isinstance(x, list | tuple))


def _only_python_numbers(data: Any) -> bool:
    if isinstance(data, list | tuple | range):
        return set(map(type, data)) <= PYTHON_NUMBERS or all(map(_only_python_numbers, data))
    return type(data) in PYTHON_NUMBERS
