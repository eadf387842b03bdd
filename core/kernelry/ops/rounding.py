"""Rounding, whole division, and the parts of a floating-point number."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import ALL, FLOATING, NUMERIC, REAL, bool_
from kernelry.engine.data.spec import Attrs, Inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.ops.arguments import integers
from kernelry.ops.elementwise import sign
from kernelry.ops.elementwise_family import BINARY_SHAPES, declare_binary, declare_unary, flat
from kernelry.ops.promotion import cast
from kernelry.ops.reduction import widened
from kernelry.ops.sample_data import Rng, values

unary, binary = partial(declare_unary, __name__), partial(declare_binary, __name__)


def _finite_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for a, b in BINARY_SHAPES:
        yield {"a": values(rng, a), "b": values(rng, b)}, {}


ceil = unary(
    "ceil",
    "Ceil",
    REAL,
    "The smallest whole number not below x.",
    flat,
    properties=["jumps", "idempotent"],
)
trunc = unary(
    "trunc", "Trunc", REAL, "x rounded toward zero.", flat, properties=["jumps", "idempotent"]
)
_round = unary(
    "round",
    "Round",
    NUMERIC,
    "The nearest whole number; halves go to the even.",
    flat,
    sample_points=(-2.5, -1.5, -0.5, 0.5, 1.5, 2.5),
    properties=["jumps", "idempotent"],
)
floor_divide = binary(
    "floor_divide",
    "FloorDiv",
    REAL,
    "floor(a / b); an integer over 0 is 0.",
    flat,
    flat,
    properties=["jumps"],
)
remainder = binary(
    "remainder",
    "Mod",
    REAL,
    "a - b * floor(a / b), which has the sign of b.",
    lambda dy, a, b, y: dy,
    lambda dy, a, b, y: -dy * (a // b),
    properties=["jumps"],
)

isfinite = unary("isfinite", "IsFinite", ALL, "Where x is finite.", result=lambda _: bool_)
isinf = unary("isinf", "IsInf", ALL, "Where x is infinite.", result=lambda _: bool_)
signbit = unary("signbit", "SignBit", FLOATING, "Where x has a minus sign.", result=lambda _: bool_)
copysign = binary(
    "copysign",
    "CopySign",
    FLOATING,
    "|a| with the sign of b.",
    lambda dy, a, b, y: dy * sign(a) * sign(y),
    flat,
    properties=["jumps"],
)
nextafter = binary(
    "nextafter",
    "NextAfter",
    FLOATING,
    "The float next to a, toward b.",
    lambda dy, a, b, y: dy,
    flat,
    samples=_finite_samples,
)


def round(x: Any, /, decimals: Length = 0) -> Tensor:
    """x rounded to `decimals` places after the point. Halves go to the even neighbour."""
    y, (decimals,) = as_tensor("Round", x), integers("Round", "decimals", [decimals])
    if decimals == 0 or (decimals > 0 and y.dtype.kind in "iu"):
        return _round(y)
    wide, scale = widened(y), 10.0 ** abs(decimals)
    return cast(
        _round(wide * scale) / scale if decimals > 0 else _round(wide / scale) * scale, y.dtype
    )


def isnan(x: Any, /) -> Tensor:
    """Where x is NaN."""
    y = as_tensor("isnan", x)
    return y != y
