"""GELU, exact and approximate."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import FLOATING
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.names import NewName
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops.activations import erf, sigmoid, times_slope
from kernelry.ops.arguments import require_bool
from kernelry.ops.elementwise import exp, tanh
from kernelry.ops.gating import where_greater
from kernelry.ops.promotion import cast, promote, shared_dtype
from kernelry.ops.reduction import widened
from kernelry.ops.sample_data import Rng, extremes, values

GELU = NewName("Gelu")
# The approximate form is x * (1 + tanh(SLOPE * (x + CUBIC * x**3))) / 2.
SLOPE, CUBIC = math.sqrt(2 / math.pi), 0.044715


def gelu(x: Any, /, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function at `x`, or times its approximation by tanh."""
    (x,) = promote("gelu", x, inexact=True)
    return dispatch(GELU, {"x": x}, {"approximate": require_bool(GELU, "approximate", approximate)})


def _gate(x: Tensor, approximate: bool, by_tanh: bool = False) -> Tensor:
    if not approximate:
        return (erf(x * math.sqrt(0.5)) + 1) * 0.5
    if by_tanh:
        return (tanh(x * (x * x * (SLOPE * CUBIC) + SLOPE)) + 1) * 0.5
    # The same function, without the cancellation in 1 + tanh.
    return sigmoid(x * (x * x * (2 * SLOPE * CUBIC) + 2 * SLOPE))


def _by_parts(by_tanh: bool, inputs: Inputs, attrs: Attrs) -> Tensor:
    x = widened(inputs["x"])  # in float16, 1 + erf has no digits left from -3.5 down
    return cast(x * _gate(x, attrs["approximate"], by_tanh), inputs["x"].dtype)


def _grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    x = widened(inputs["x"])
    gate = _gate(x, attrs["approximate"])
    if attrs["approximate"]:
        bell = gate * (1 - gate)
        near = where_greater(bell, 0, x, 0)  # elsewhere its cube may overflow
        rise = bell * near * (near * near * (6 * SLOPE * CUBIC) + 2 * SLOPE)
    else:
        rise = times_slope(x, exp(x * x * -0.5)) * (1 / math.sqrt(2 * math.pi))
    return {"x": dy * cast(gate + rise, dy.dtype)}


def _infer(inputs: Inputs, attrs: Attrs) -> Spec:
    require_bool(GELU, "approximate", attrs["approximate"])
    return Spec(inputs["x"].shape, shared_dtype(GELU, inputs, FLOATING))


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for approximate, shape in product((False, True), ((), (2, 3, 5), (1003,), (0, 3))):
        yield {"x": values(rng, shape)}, {"approximate": approximate}
    for approximate in (False, True):
        yield {"x": extremes(rng, (67,))}, {"approximate": approximate}
    yield {"x": values(rng, (4, 5), np.float64)}, {}


register_op(
    GELU,
    ("x",),
    {"approximate": False},
    infer=_infer,
    grad=_grad,
    decompositions=[
        Decomposition(partial(_by_parts, False), needs=("Multiply", "Add", "Erf", "Sigmoid")),
        Decomposition(partial(_by_parts, True), needs=("Multiply", "Add", "Erf", "Tanh")),
    ],
    samples=_samples,
    doc="x * (1 + erf(x / sqrt(2))) / 2; if approximate, "
    "x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2.",
    kind="elementwise",
    layer=True,
)
