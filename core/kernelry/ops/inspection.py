"""Questions about dtypes and about the namespace."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import PYTHON_NUMBERS
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak
from kernelry.engine.errors import (
    ArgumentError,
    BackendError,
)
from kernelry.engine.registry.backends import device_of, devices_of, get_backend, list_backends
from kernelry.ops.arguments import (
    one_of,
)
from kernelry.ops.promotion import common_dtype

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(op: str, given: Any) -> DType:
    is_array = isinstance(given, Tensor | np.ndarray | np.generic)
    return dtypes.as_dtype(op, given.dtype if is_array else given)


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of an array's."""
    dtypes.require_dtype("finfo", dtype := _dtype_of("finfo", type), dtypes.INEXACT)
    info = np.finfo(dtype)
    limits = (info.eps, info.max, info.min, info.smallest_normal)
    eps, largest, smallest, normal = map(float, limits)
    return FloatInfo(info.bits, eps, largest, smallest, normal, _dtype_of("finfo", info.dtype))


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype, or of an array's."""
    dtypes.require_dtype("iinfo", dtype := _dtype_of("iinfo", type), dtypes.INTEGER)
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "integral", or one of a tuple of them."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if isinstance(kind, str):
        return (
            dtypes.as_dtype("isdtype", dtype).kind
            in _KINDS[one_of("isdtype", "kind", kind, _KINDS)]
        )
    return dtypes.as_dtype("isdtype", dtype) is dtypes.as_dtype("isdtype", kind)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype to which an op brings such operands."""
    if not arrays_and_dtypes:
        raise ArgumentError("result_type: there is nothing to promote. Pass arrays or dtypes.")
    given = [
        x if type(x) in (*PYTHON_NUMBERS, Weak) else _dtype_of("result_type", x)
        for x in arrays_and_dtypes
    ]
    strong = {x for x in given if isinstance(x, np.dtype)}
    return common_dtype("result_type", strong, [x for x in given if not isinstance(x, np.dtype)])


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion leads from the one dtype to the other."""
    return result_type(_dtype_of("can_cast", from_), to) is dtypes.as_dtype("can_cast", to)


class NamespaceInfo:
    """What the Array API standard lets a library ask. A device is a name, such as "gpu:1"."""

    def capabilities(self) -> dict[str, Any]:
        eager = {"boolean indexing": True, "data-dependent shapes": True}
        return {**eager, "max dimensions": 64}

    def default_device(self) -> str:
        return get_backend()

    def devices(self) -> tuple[str, ...]:
        """The devices that start on this machine."""
        names: list[str] = []
        for backend in list_backends():
            with suppress(BackendError):
                names += devices_of(backend)
        working = []
        for name in dict.fromkeys([*names, get_backend()]):  # which its backend may not list
            with suppress(BackendError):
                working.append(device_of(name).name)
        return tuple(working)

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        return {
            "real floating": dtypes.float32,
            "complex floating": dtypes.complex64,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes of `kind`, among which float16 is not."""
        standard = [dtype for dtype in dtypes.ALL if dtype is not dtypes.float16]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """The namespace's capabilities, devices and dtypes."""
    return NamespaceInfo()
