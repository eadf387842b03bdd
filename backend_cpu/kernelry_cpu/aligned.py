"""Arrays' addresses, and arrays that start on a cache line, so that no vector straddles two."""

import ctypes
import math

import numpy as np

from kernelry_cpu.impl.backend import Array
from kernelry_cpu.simd.targets import FLOAT_BYTES, LINE_FLOATS

_HEADER_BYTES, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


def _read_address(array: Array) -> int:
    """NumPy's ABI has it after the object's header."""
    return _word_at(id(array) + _HEADER_BYTES).value


def _ask_for_address(array: Array) -> int:
    return array.ctypes.data


# Asking takes five times as long, which shows in a product of one row.
_probe = np.empty(2)[1:]
address_of = _read_address if _read_address(_probe) == _probe.ctypes.data else _ask_for_address


def aligned_empty(shape: tuple[int, ...]) -> Array:
    spare = np.empty(math.prod(shape) + LINE_FLOATS, np.float32)
    return np.ndarray(shape, spare.dtype, spare, -address_of(spare) % (FLOAT_BYTES * LINE_FLOATS))
