"""Integer operations that LLVM leaves undefined for some operands, with NumPy's result for all.

Nothing here traps. A right operand that is a Python int is baked into the code, where a division
becomes a multiplication.
"""

from kernelry_cpu.simd.elements import FLOAT32, FLOAT64, INT32, integer_like
from kernelry_cpu.simd.values import Condition
from kernelry_cpu.simd.vectors import Vec


def floor_divide(a: Vec, b: Vec | int) -> Vec:
    """`a // 0` is 0, and the most negative number over -1 is itself."""
    return _divmod(a, b)[0]


def remainder(a: Vec, b: Vec | int) -> Vec:
    """With the sign of `b`. `a % 0` is 0."""
    return _divmod(a, b)[1]


def _divmod(a: Vec, b: Vec | int) -> tuple[Vec, Vec]:
    if isinstance(b, int):
        if b in (0, -1):
            return a * b, a.like(0)
        if b > 0 and b.bit_count() == 1:
            return a >> (b.bit_length() - 1), a & (b - 1)
        return _floored(a, a.like(b), a.quotient(b))
    traps = b.equals(0) | b.equals(-1) if a.dtype.kind == "i" else b.equals(0)
    safe = traps.select(b.like(1), b)
    quotient, rest = _floored(a, safe, _truncated_quotient(a, safe))
    return traps.select(a * b, quotient), rest


def _truncated_quotient(a: Vec, b: Vec) -> Vec:
    """No target divides vectors of integers, but a float with twice the bits does so exactly."""
    if a.dtype.itemsize == 8:
        return a.quotient(b)
    if a.dtype.itemsize == 4:
        return (a.astype(FLOAT64) / b.astype(FLOAT64)).astype(a.dtype)
    return (a.astype(FLOAT32) / b.astype(FLOAT32)).astype(INT32).astype(a.dtype)


def _floored(a: Vec, b: Vec, quotient: Vec) -> tuple[Vec, Vec]:
    rest = a - quotient * b
    if a.dtype.kind == "u":
        return quotient, rest
    rounded_up = rest.differs(0) & ((rest ^ b) < 0)
    return rounded_up.select(quotient - 1, quotient), rounded_up.select(rest + b, rest)


def left_shift(a: Vec, count: Vec | int) -> Vec:
    """A count that is negative or past the width shifts all bits out, in both directions."""
    within, safe = _count(a, count)
    return within.select(a << safe, a.like(0))


def right_shift(a: Vec, count: Vec | int) -> Vec:
    within, safe = _count(a, count)
    return a >> safe if a.dtype.kind == "i" else within.select(a >> safe, a.like(0))


def _count(a: Vec, count: Vec | int) -> tuple[Condition, Vec]:
    """Whether the count is within the width, and the count or else the largest that is."""
    unsigned, most = a.like(count).astype(integer_like(a.dtype, "u")), 8 * a.dtype.itemsize - 1
    return unsigned <= most, unsigned.at_most(most).astype(a.dtype)


def power(a: Vec, b: Vec | int) -> Vec:
    """By squaring. Under a negative exponent, all but 1 and -1 give 0."""
    if isinstance(b, int) and b >= 0:
        result = a.like(1)
        for bit in f"{b:b}":
            result = result * result * a if bit == "1" else result * result
        return result

    def next_bit(values: list[Vec]) -> tuple[list[Vec], Condition]:
        result, base, bits = values
        result, bits = (bits & 1).is_true().select(result * base, result), bits >> 1
        return [result, base * base, bits], bits.is_true().any()

    exponent = a.like(b)
    negative = exponent < 0
    result = a.f.iterate([a.like(1), a, negative.select(exponent & 1, exponent)], next_bit)[0]
    return (negative & abs(a).differs(1)).select(a.like(0), result)


def sign(x: Vec) -> Vec:
    return x.at_most(1).at_least(-1) if x.dtype.kind == "i" else x.at_most(1)
