"""Elementary functions of vectors of float32 or float64. docs/accuracy.md lists their errors.

They call no library and read no table, so that an object file needs no linker. Special values are
as in NumPy. A fitted polynomial is listed lowest power first, and has the least greatest error.
"""

from kernelry_cpu.simd.vector_math.division import floor_divide, remainder
from kernelry_cpu.simd.vector_math.error_function import erf, one_plus_erf
from kernelry_cpu.simd.vector_math.exponentials import exp, exp_of_negative, expm1, sigmoid
from kernelry_cpu.simd.vector_math.gelu import gelu, tanh_gelu
from kernelry_cpu.simd.vector_math.hyperbolic import (
    acosh,
    asinh,
    atanh,
    cosh,
    one_plus_tanh,
    sinh,
    tanh,
)
from kernelry_cpu.simd.vector_math.inverse_trigonometry import acos, asin, atan, atan2
from kernelry_cpu.simd.vector_math.logarithms import log, log1p, log2, log10, logaddexp
from kernelry_cpu.simd.vector_math.powers import hypot, power
from kernelry_cpu.simd.vector_math.rounding import floor, nearest, next_after, sign
from kernelry_cpu.simd.vector_math.trigonometry import cos, sin, tan

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "erf",
    "exp",
    "exp_of_negative",
    "expm1",
    "floor",
    "floor_divide",
    "gelu",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "nearest",
    "next_after",
    "one_plus_erf",
    "one_plus_tanh",
    "power",
    "remainder",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "tan",
    "tanh",
    "tanh_gelu",
]
