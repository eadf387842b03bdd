"""The dtypes that a tensor can have. They are NumPy's own dtype objects."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelry.engine.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

INTEGER = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
FLOATING = (float16, float32, float64)
REAL = (*FLOATING, *INTEGER)
INEXACT = (*FLOATING, complex64, complex128)
NUMERIC = (*INEXACT, *INTEGER)
ORDERED = (*REAL, bool_)
ALL = (*NUMERIC, bool_)

# One object for each dtype, whatever its byte order or C name, so that `is` can compare them.
_CANONICAL = {spelling: dtype for dtype in ALL for spelling in (dtype, dtype.newbyteorder())}


def as_dtype(op: str, dtype: Any) -> DType:
    """The supported dtype that `dtype` names."""
    try:
        if dtype is not None:
            return _CANONICAL[np.dtype(dtype)]
    except (KeyError, TypeError, ValueError):
        pass
    raise DTypeError(f"{op}: dtype {dtype} is not supported. Valid choices: {_names(ALL)}.")


def require_dtype(op: str, dtype: DType, allowed: tuple[DType, ...]) -> None:
    if dtype not in allowed:
        raise DTypeError(
            f"{op}: dtype {dtype} is not supported. Valid choices: {_names(allowed)}. "
            "Convert with kr.astype."
        )


def _names(dtypes: tuple[DType, ...]) -> str:
    return ", ".join(dtype.name for dtype in dtypes)
