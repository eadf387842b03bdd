"""Elementwise kernels: one row for each op. An op with no row is forwarded.

The rows of a table take the same arguments, and share one program, since a build is slow.
Inputs go by their names, and attribute `n` by `n_`. `V` is a scalar or a vector type.
"""

import math

import numpy as np

from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.mapping import Choice, converted, map_into, scalar
from kernelry_gpu.kernels.table import FLOATS, ORDERED, Task, kernel
from kernelry_gpu.layout import FLOAT16, FLOAT32, DType, View

_EXTREMES = {"Maximum": "LARGER(a, b)", "Minimum": "SMALLER(a, b)"}
_COMPARISONS = {
    "Equal": "a == b",
    "NotEqual": "a != b",
    "Less": "a < b",
    "LessEqual": "a <= b",
    "Greater": "a > b",
    "GreaterEqual": "a >= b",
}
# Never on vectors: beside a huge lane, PoCL's are wrong in the other lanes.
PERIODIC = {"Sin": "sin(x)", "Cos": "cos(x)", "Tan": "tan(x)"}
_ANGLES = ("Asin", "Acos", "Atan")
_HYPERBOLIC = ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
FLOAT_TABLES = (
    {
        "Abs": "fabs(x)",
        "Neg": "-x",
        "Square": "x * x",
        "Sqrt": "sqrt(x)",
        "Floor": "floor(x)",
        "Ceil": "ceil(x)",
        "Trunc": "trunc(x)",
        "Round": "rint(x)",
        "Sign": "x != x ? x : sign(x)",
        "StopGradient": "x",
        "Relu": "AT_LEAST(x, 0)",
        "Relu6": "CLAMPED(x, 0, 6)",
    },
    {
        "Exp": "exp(x)",
        "Expm1": "expm1(x)",
        "Log": "log(x)",
        "Log1p": "log1p(x)",
        "Tanh": "tanh(x)",
        "Erf": "erf(x)",
        "Elu": "ELU(x)",
        "Sigmoid": "SIGMOID(x)",
    },
    {name: f"{name.lower()}(x)" for name in (*_ANGLES, *_HYPERBOLIC, "Log2", "Log10")},
    PERIODIC,
    {"LeakyRelu": "SLOPED(x, alpha_)"},
    {"ClipByValue": "CLAMPED(x, min_, max_)"},
    {
        "Add": "a + b",
        "Sub": "a - b",
        "Multiply": "a * b",
        "RealDiv": "a / b",
        "SquaredDifference": "(a - b) * (a - b)",
        "Prelu": "SLOPED(a, b)",
        **_EXTREMES,
    },
    {"Pow": "pow(a, b)", "Atan2": "atan2(a, b)", "Hypot": "hypot(a, b)"},
    {"SelectGreater": "a > b ? then : otherwise"},
    _COMPARISONS,
)
# And booleans. Signed overflow is undefined in C, so arithmetic is unsigned, and wraps.
INTEGER_TABLES = (
    {
        "Abs": "abs(x)",
        "Neg": "-(WRAPPING)x",
        "Square": "(WRAPPING)x * (WRAPPING)x",
        "Floor": "x",
        "BitwiseNot": "~x",
        # Not AT_LEAST, which on a char crashes the compiler of Mesa 22.3's llvmpipe.
        "Relu": "x > 0 ? x : 0",
        "Relu6": "CLAMPED(x, 0, 6)",
    },
    {
        "Add": "(WRAPPING)a + (WRAPPING)b",
        "Sub": "(WRAPPING)a - (WRAPPING)b",
        "Multiply": "(WRAPPING)a * (WRAPPING)b",
        "Pow": "INTEGER_POWER(WRAPPING, a, b)",
        "LeftShift": "b < 0 || b >= (int)(8 * sizeof(T)) ? 0 : (WRAPPING)a << b",
        "RightShift": "b < 0 || b >= (int)(8 * sizeof(T)) ? (a < 0 ? ~(T)0 : (T)0) : a >> b",
        "BitwiseAnd": "a & b",
        "BitwiseOr": "a | b",
        "BitwiseXor": "a ^ b",
        **_EXTREMES,
    },
    _COMPARISONS,
)
BOOLEAN_TABLES = ({"BitwiseNot": "!x"},)
_GELUS = (
    "x * (T)0.5f * ((V)(1) + erf(x * root_half))",
    "x * SIGMOID(slope * x * ((V)(1) + cubic * x * x))",
)
_GELU_NUMBERS = {"root_half": math.sqrt(0.5), "slope": math.sqrt(8 / math.pi), "cubic": 0.044715}
# By the op's name and the dtype's kind.
CHOICES = {
    (name, kind): Choice(tuple(table.values()), index)
    for kinds, tables in (("f", FLOAT_TABLES), ("iub", INTEGER_TABLES), ("b", BOOLEAN_TABLES))
    for kind in kinds
    for table in tables
    for index, name in enumerate(table)
}


def spelling(task: Task, dtype: DType) -> tuple[Choice, dict[str, np.generic]]:
    """The op's expression on `dtype`, and the numbers that it names."""
    dtype = FLOAT32 if dtype == FLOAT16 else dtype
    if task.name == "Gelu":
        # As arguments, since a constant in the text would be either too short or a double.
        choice, numbers = Choice(_GELUS, task.attrs["approximate"]), _GELU_NUMBERS
    else:
        choice = CHOICES[task.name, dtype.kind]
        numbers = {f"{name}_": value for name, value in task.attrs.items()}
    return choice, {name: scalar(number, dtype) for name, number in numbers.items()}


def _elementwise(encoder: Encoder, task: Task) -> View:
    inputs = {name: encoder.strided(x) for name, x in task.inputs.items()}
    dtype = next(iter(inputs.values())).dtype
    choice, scalars = spelling(task, dtype)
    y = encoder.empty(task.output.shape, task.output.dtype)
    packed = dtype.kind == "f" and task.name not in PERIODIC
    return map_into(encoder, y, choice, inputs, scalars, packed)


for _name, _ in CHOICES:
    _dtypes = tuple(dtype for dtype in ORDERED if (_name, dtype.kind) in CHOICES)
    kernel(_name, dtypes=_dtypes, replaceable="Shift" in _name)(_elementwise)
kernel("Gelu", dtypes=FLOATS, replaceable=True)(_elementwise)


@kernel("Cast", dtypes=ORDERED)
def cast(encoder: Encoder, task: Task) -> View:
    return converted(encoder, encoder.strided(task.inputs["x"]), task.output.dtype)
