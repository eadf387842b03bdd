"""Arrays that start on a cache line, so that no vector straddles two."""

import math

import numpy as np

from kernelry_cpu.impl.backend import Array

_LINE_BYTES = 64


def aligned_empty(shape: tuple[int, ...]) -> Array:
    size = math.prod(shape)
    spare = np.empty(size + _LINE_BYTES // 4, np.float32)
    start = -spare.ctypes.data % _LINE_BYTES // 4
    return spare[start : start + size].reshape(shape)
