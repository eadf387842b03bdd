"""Elementwise kernels: one row for each op. An op with no row is forwarded."""

from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.mapping import converted, map_into, scalar
from kernelry_gpu.kernels.table import FLOATS, NUMBERS, ORDERED, Task, kernel
from kernelry_gpu.layout import View

# Inputs go by their names, and attribute `n` by `n_`. `V` is a scalar or a vector type.
FLOAT_ROWS = {
    "Abs": "fabs(x)",
    "Neg": "-x",
    "Square": "x * x",
    "Sqrt": "sqrt(x)",
    "Exp": "exp(x)",
    "Expm1": "expm1(x)",
    "Log": "log(x)",
    "Log1p": "log1p(x)",
    "Tanh": "tanh(x)",
    "Floor": "floor(x)",
    "Elu": "ELU(x)",
    "Sigmoid": "SIGMOID(x)",
    "LeakyRelu": "SLOPED(x, alpha_)",
    "ClipByValue": "CLAMPED(x, min_, max_)",
    "Add": "a + b",
    "Sub": "a - b",
    "Multiply": "a * b",
    "RealDiv": "a / b",
    "Pow": "pow(a, b)",
    "Prelu": "SLOPED(a, b)",
}
# Signed overflow is undefined in C, so these compute in an unsigned type, and wrap as NumPy does.
INTEGER_ROWS = {
    "Abs": "abs(x)",
    "Neg": "-(WRAPPING)x",
    "Square": "(WRAPPING)x * (WRAPPING)x",
    "Floor": "x",
    "Add": "(WRAPPING)a + (WRAPPING)b",
    "Sub": "(WRAPPING)a - (WRAPPING)b",
    "Multiply": "(WRAPPING)a * (WRAPPING)b",
    "Pow": "INTEGER_POWER(a, b)",
}
# For floats, integers and booleans.
ORDERED_ROWS = {
    "Relu": "x < (V)(0) ? (V)(0) : x",
    "Relu6": "CLAMPED(x, 0, 6)",
    "Maximum": "LARGER(a, b)",
    "Minimum": "SMALLER(a, b)",
    "Equal": "a == b",
    "NotEqual": "a != b",
    "Less": "a < b",
    "LessEqual": "a <= b",
    "Greater": "a > b",
    "GreaterEqual": "a >= b",
}


def _elementwise(encoder: Encoder, task: Task) -> View:
    inputs = {name: encoder.view(x) for name, x in task.inputs.items()}
    dtype = next(iter(inputs.values())).dtype
    rows = FLOAT_ROWS if dtype.kind == "f" else INTEGER_ROWS
    expression = ORDERED_ROWS.get(task.name) or rows[task.name]
    scalars = {f"{name}_": scalar(value, dtype) for name, value in task.attrs.items()}
    y = encoder.empty(task.output.shape, task.output.dtype)
    return map_into(encoder, y, expression, inputs, scalars, packed=dtype.kind == "f")


for _name in FLOAT_ROWS:
    kernel(_name, dtypes=NUMBERS if _name in INTEGER_ROWS else FLOATS)(_elementwise)
kernel(*ORDERED_ROWS, dtypes=ORDERED)(_elementwise)


@kernel("Cast", dtypes=ORDERED, computes=False)
def cast(encoder: Encoder, task: Task) -> View:
    return converted(encoder, encoder.view(task.inputs["x"]), task.output.dtype)
