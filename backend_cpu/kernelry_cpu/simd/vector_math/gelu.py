"""GELU, exact and approximate."""

import math

from kernelry_cpu.simd.elements import FLOAT32
from kernelry_cpu.simd.vector_math.error_function import erf, one_plus_erf
from kernelry_cpu.simd.vector_math.exponentials import sigmoid
from kernelry_cpu.simd.vectors import Vec

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def gelu(x: Vec) -> Vec:
    z = x * math.sqrt(0.5)
    return (x * 0.5) * (one_plus_erf(z) if x.dtype == FLOAT32 else erf(z) + 1.0)


def tanh_gelu(x: Vec) -> Vec:
    """(1 + tanh(z)) / 2 is sigmoid(2 z), which has no cancellation."""
    return x * sigmoid(x * (x * x).multiply_add(2 * _SLOPE * _CUBIC, 2 * _SLOPE))
