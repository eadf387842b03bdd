"""Element types. They are NumPy's dtypes; this is what they are to LLVM."""

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
UINT16: DType = np.dtype(np.uint16)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_SPECIAL = {BOOL: "i1", FLOAT16: "half", FLOAT32: "float", FLOAT64: "double"}
_STORED_AS = {BOOL: UINT8, FLOAT16: UINT16}


def llvm_type(dtype: DType) -> str:
    return _SPECIAL.get(dtype) or f"i{8 * dtype.itemsize}"


def in_registers(dtype: DType) -> DType:
    """float16 is only storage: a load widens it, and a store rounds."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def in_memory(dtype: DType) -> DType:
    """What a load reads before it converts: a bool is a byte, and a float16 its bits."""
    return _STORED_AS.get(dtype, dtype)


def integer_like(dtype: DType, kind: str = "i") -> DType:
    """The integer of the same size: signed, or unsigned for the `kind` "u"."""
    return np.dtype(f"{kind}{dtype.itemsize}")
