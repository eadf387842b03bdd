"""Arrays that start on a cache line, so that no vector straddles two."""

import math

import numpy as np

from kernelry_cpu.impl.backend import Array
from kernelry_cpu.simd.targets import LINE_FLOATS


def aligned_empty(shape: tuple[int, ...]) -> Array:
    size = math.prod(shape)
    spare = np.empty(size + LINE_FLOATS, np.float32)
    start = -spare.ctypes.data // 4 % LINE_FLOATS
    return spare[start : start + size].reshape(shape)
