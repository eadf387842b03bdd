"""The generated form of each elementwise op: a function of its inputs and then its attributes.

The vectors have the op's dtype, except that float16 arrives as float32 and is rounded afterwards.
"""

import math
import operator
from collections.abc import Callable

from kernelry_cpu.simd import integers, levels, storage, vector_math
from kernelry_cpu.simd.elements import FLOAT16, FLOAT64, INT32, UINT16, DType, integer_like
from kernelry_cpu.simd.values import Condition
from kernelry_cpu.simd.vectors import Vec

Operation = Callable[..., Vec | Condition]


def _by_kind(for_floats: Operation, for_integers: Operation = lambda x: x) -> Operation:
    return lambda x, *rest: (for_floats if x.dtype.kind == "f" else for_integers)(x, *rest)


def _prelu(x: Vec, slope: Vec) -> Vec:
    return (x < 0).select(x * slope, x)


def _never(x: Vec) -> Condition:
    return x.is_nan()


def _next_half_after(a: Vec, b: Vec) -> Vec:
    bits = storage.encoded(a, FLOAT16).astype(INT32)
    moved = ((a < b) ^ (a < 0)).select(bits + 1, bits - 1)
    moved = a.equals(0).select((b < 0).select(bits.like(0x8001), bits.like(1)), moved)
    y = a.equals(b).select(a, storage.decoded(moved.astype(UINT16), FLOAT16))
    return (a.is_nan() | b.is_nan()).select(a + b, y)


# A few instructions each.
_SHORT: dict[str, Operation] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Multiply": operator.mul,
    "RealDiv": operator.truediv,
    "Maximum": Vec.maximum,
    "Minimum": Vec.minimum,
    "Neg": operator.neg,
    "Abs": abs,
    "Square": lambda x: x * x,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "Sqrt": lambda x: x.intrinsic("sqrt"),
    "Floor": _by_kind(vector_math.floor),
    "Ceil": _by_kind(lambda x: -vector_math.floor(-x)),
    "Trunc": _by_kind(lambda x: vector_math.floor(abs(x)).intrinsic("copysign", x)),
    "Round": _by_kind(vector_math.nearest),
    "Sign": _by_kind(vector_math.sign, integers.sign),
    "CopySign": lambda a, b: a.intrinsic("copysign", b),
    "SignBit": lambda x: x.bitcast(integer_like(x.dtype)) < 0,
    "IsInf": _by_kind(lambda x: abs(x).equals(math.inf), _never),
    "IsFinite": _by_kind(lambda x: abs(x) < math.inf, lambda x: ~_never(x)),
    "Relu": lambda x: x.at_least(0),
    "Relu6": lambda x: x.at_least(0).at_most(6),
    "ClipByValue": lambda x, low, high: x.maximum(low).minimum(high),
    "Prelu": _prelu,
    "LeakyRelu": _prelu,
    "Equal": Vec.equals,
    "NotEqual": Vec.differs,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Select": lambda condition, a, b: condition.is_true().select(a, b),
    "SelectGreater": lambda a, b, then, otherwise: (a > b).select(then, otherwise),
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "BitwiseNot": operator.invert,
    "LeftShift": integers.left_shift,
    "RightShift": integers.right_shift,
    "StopGradient": lambda x: x,
    "Conj": lambda x: x,
    "Real": lambda x: x,
    "Imag": lambda x: x.like(0),
}
# Some tens of instructions each.
_LONG: dict[str, Operation] = {
    "Exp": vector_math.exp,
    "Expm1": vector_math.expm1,
    "Log": vector_math.log,
    "Log1p": vector_math.log1p,
    "Log2": vector_math.log2,
    "Log10": vector_math.log10,
    "LogAddExp": vector_math.logaddexp,
    "Pow": _by_kind(vector_math.power, integers.power),
    "FloorDiv": _by_kind(vector_math.floor_divide, integers.floor_divide),
    "Mod": _by_kind(vector_math.remainder, integers.remainder),
    "Hypot": vector_math.hypot,
    "NextAfter": vector_math.next_after,
    "Sin": vector_math.sin,
    "Cos": vector_math.cos,
    "Tan": vector_math.tan,
    "Asin": vector_math.asin,
    "Acos": vector_math.acos,
    "Atan": vector_math.atan,
    "Atan2": vector_math.atan2,
    "Sinh": vector_math.sinh,
    "Cosh": vector_math.cosh,
    "Tanh": vector_math.tanh,
    "Asinh": vector_math.asinh,
    "Acosh": vector_math.acosh,
    "Atanh": vector_math.atanh,
    "Erf": vector_math.erf,
    "Sigmoid": vector_math.sigmoid,
    "Gelu": vector_math.gelu,
    "Elu": lambda x: (x < 0).select(vector_math.expm1(x), x),
}
# No op has these names: lowering writes them in place of others.
_INTERNAL: dict[str, Operation] = {
    "OnePlusErf": vector_math.one_plus_erf,
    "OnePlusTanh": vector_math.one_plus_tanh,
    "TanhGelu": vector_math.tanh_gelu,
    # x ** 0.5, which unlike a square root is positive for -0 and for -inf.
    "HalfPower": lambda x: abs(x.equals(-math.inf).select(x, x.intrinsic("sqrt"))),
    "NextHalfAfter": _next_half_after,
}
# The parts of Quantize.
_ROUNDING: dict[str, Operation] = {
    "Bounded": levels.bounded,
    "Whole": levels.whole,
    "LowBits": levels.low_bits,
}

OPS = frozenset({*_SHORT, *_LONG})
LONG = frozenset({*_LONG, *_INTERNAL})
OPERATIONS = _SHORT | _LONG | _INTERNAL | _ROUNDING


def branches(op: str, dtype: DType) -> bool:
    """Whether its code has a slow path, as for a huge argument. Only speed depends on this."""
    has_slow_path = op in ("Sin", "Cos", "Tan", "Mod", "FloorDiv") and dtype.kind == "f"
    return has_slow_path or (op == "Log" and dtype == FLOAT64)
