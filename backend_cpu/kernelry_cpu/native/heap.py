"""Large blocks of the process's memory, where the C library's own habits are costly."""

import ctypes
import math
import sys
from collections.abc import Callable
from weakref import ref

import numpy as np

from kernelry_cpu.program.alignment import address_of, aligned_empty
from kernelry_cpu.program.lengths import Numbers
from kernelry_cpu.program.views import Array
from kernelry_cpu.simd.elements import UINT8, DType

# In bytes: the results whose memory is used again.
_REUSED = range(1 << 23, 1 << 28)
# The latest such block, with the array that all its users refer to.
_latest: list[tuple[Array, Callable[[], Array | None]]] = []


def new_result(shape: Numbers, dtype: DType) -> tuple[Array, int]:
    """The array and its address. Fresh pages for a prompt's logits can take a third of its time."""
    if (size := math.prod(shape) * dtype.itemsize) not in _REUSED:
        return aligned_empty(shape, dtype)
    try:
        block, lease = _latest.pop()
        fits = lease() is None and size <= block.size <= 2 * size
    except IndexError:
        fits = False
    if not fits:
        block = aligned_empty((size + size // 2,), UINT8)[0]
    # Through a memoryview, or views would refer to the block itself.
    leased = np.frombuffer(block.data, UINT8, size)
    _latest[:] = [(block, ref(leased))]
    return np.ndarray(shape, dtype, leased), address_of(leased)


def return_free_pages() -> None:
    """Weights that have been packed leave holes, which glibc would keep."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
