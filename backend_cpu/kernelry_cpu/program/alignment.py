"""Arrays that start on a cache line, so that no vector straddles two."""

import ctypes
import math

import numpy as np

from kernelry_cpu.program.lengths import Numbers
from kernelry_cpu.program.views import Array
from kernelry_cpu.simd.elements import UINT8, DType
from kernelry_cpu.simd.targets import LINE_BYTES

_word_at, _HEADER = ctypes.c_size_t.from_address, object.__basicsize__


def address_of(array: Array) -> int:
    """The first field in NumPy's C struct. `ctypes.data` takes several times as long."""
    return _word_at(id(array) + _HEADER).value


def aligned_empty(shape: Numbers, dtype: DType) -> tuple[Array, int]:
    """The array and its address."""
    spare = np.empty(math.prod(shape) * dtype.itemsize + LINE_BYTES, UINT8)
    address = address_of(spare)
    skipped = -address % LINE_BYTES
    return np.ndarray(shape, dtype, spare, skipped), address + skipped
