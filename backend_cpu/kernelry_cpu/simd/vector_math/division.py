"""Python's `%` and `//` of floats, to the bit as NumPy has them. Both start from C's `fmod`."""

import math

from kernelry_cpu.simd.elements import FLOAT32, FLOAT64
from kernelry_cpu.simd.values import Condition
from kernelry_cpu.simd.vector_math.arithmetic import halves
from kernelry_cpu.simd.vector_math.formats import FORMATS, leading_power, with_sign_of
from kernelry_cpu.simd.vector_math.rounding import floor
from kernelry_cpu.simd.vectors import Vec


def _quotient_limit(x: Vec) -> float:
    """`_left_over` is exact for a quotient below this."""
    return 2.0 ** (FORMATS[x.dtype].mantissa_bits if x.f.target.full_floats else 24)


def _left_over(a: Vec, b: Vec, quotient: Vec) -> Vec:
    times, rest = -floor(quotient), a
    for part in [b] if a.f.target.full_floats else halves(b):
        rest = times.multiply_add(part, rest)
    # The quotient may have been rounded up to a whole number.
    return (a < b).select(a, (rest < 0.0).select(rest + b, rest))


def _leading_power(x: Vec) -> Vec:
    """Of denormals too."""
    return (x < 1.0).select(leading_power(x * 2.0**64) * 2.0**-64, leading_power(x))


def _long_division(a: Vec, b: Vec) -> Vec:
    """Each turn divides by b times a power of two, which takes at least 21 bits off the rest."""
    mantissa = b / _leading_power(b)

    def turn(values: list[Vec]) -> tuple[list[Vec], Condition]:
        (rest,) = values
        divisor = (_leading_power(rest) * (4 / _quotient_limit(a)) * mantissa).at_least(b)
        rest = _left_over(rest, divisor, rest / divisor)
        # A zero or an infinity leaves NaN, which stops too.
        return [rest], (rest >= b).any()

    return a.f.iterate([a], turn)[0]


def _truncated_remainder(a: Vec, b: Vec) -> Vec:
    """Exact, and with the sign of `a`."""
    if a.dtype == FLOAT32 and not a.f.target.full_floats:
        return _truncated_remainder(a.astype(FLOAT64), b.astype(FLOAT64)).astype(FLOAT32)
    sizes = abs(a), abs(b)
    quotient = sizes[0] / sizes[1]
    usual = _left_over(*sizes, quotient)
    return with_sign_of(
        a.f.patched(quotient >= _quotient_limit(a), usual, _long_division, *sizes), a
    )


def _opposed(rest: Vec, b: Vec) -> Condition:
    return rest.differs(0.0) & ((rest < 0.0) ^ (b < 0.0))


def remainder(a: Vec, b: Vec) -> Vec:
    rest = _truncated_remainder(a, b)
    return with_sign_of(_opposed(rest, b).select(rest + b, rest), b)


def floor_divide(a: Vec, b: Vec) -> Vec:
    """With an infinity, or by zero, it is the plain quotient."""
    rest, quotient = _truncated_remainder(a, b), a / b
    nearly_whole = (a - rest) / b
    nearly_whole = _opposed(rest, b).select(nearly_whole - 1.0, nearly_whole)
    whole = floor(nearly_whole)
    whole = (nearly_whole - whole > 0.5).select(whole + 1.0, whole)
    plain = rest.is_nan() | abs(b).equals(math.inf)
    return plain.select(quotient, with_sign_of(whole, quotient))
