"""Ops on the bits of integers, and on truth values."""

from functools import partial
from typing import Any

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import INTEGER, bool_
from kernelry.engine.data.tensor import Tensor
from kernelry.ops.elementwise_family import declare_binary, declare_unary
from kernelry.ops.promotion import cast

unary, binary = partial(declare_unary, __name__), partial(declare_binary, __name__)
_BITS = (*INTEGER, bool_)

bitwise_invert = unary("bitwise_invert", "BitwiseNot", _BITS, "~x.")
bitwise_and = binary("bitwise_and", "BitwiseAnd", _BITS, "a & b.", commutative=True)
bitwise_or = binary("bitwise_or", "BitwiseOr", _BITS, "a | b.", commutative=True)
bitwise_xor = binary("bitwise_xor", "BitwiseXor", _BITS, "a ^ b.", commutative=True)
bitwise_left_shift = binary(
    "bitwise_left_shift", "LeftShift", INTEGER, "a << b; any b outside a's width shifts all out."
)
bitwise_right_shift = binary(
    "bitwise_right_shift", "RightShift", INTEGER, "a >> b, which keeps the sign of a."
)


def _truth(op: str, x: Any) -> Tensor:
    return cast(as_tensor(op, x), bool_)


def logical_not(x: Any, /) -> Tensor:
    """Where x is false."""
    return ~_truth("logical_not", x)


def logical_and(a: Any, b: Any, /) -> Tensor:
    """Where both a and b are true."""
    return _truth("logical_and", a) & _truth("logical_and", b)


def logical_or(a: Any, b: Any, /) -> Tensor:
    """Where a or b is true."""
    return _truth("logical_or", a) | _truth("logical_or", b)


def logical_xor(a: Any, b: Any, /) -> Tensor:
    """Where just one of a and b is true."""
    return _truth("logical_xor", a) ^ _truth("logical_xor", b)
