"""Arrays that start on a cache line, so that no vector straddles two."""

import math

import numpy as np

from kernelry_cpu.program.views import Array, Shape
from kernelry_cpu.simd.elements import UINT8, DType
from kernelry_cpu.simd.targets import LINE_BYTES


def aligned_empty(shape: Shape, dtype: DType) -> tuple[Array, int]:
    """The array and its address."""
    spare = np.empty(math.prod(shape) * dtype.itemsize + LINE_BYTES, UINT8)
    address = spare.ctypes.data
    skipped = -address % LINE_BYTES
    return np.ndarray(shape, dtype, spare, skipped), address + skipped
