"""A comparison and a choice in one kernel, from which the gradients of kinked functions are made.

Such a gradient is then one eager call, with no mask in memory. A backend without this kernel
gets Greater and Select.
"""

from collections.abc import Iterator
from typing import Any

from kernelry.engine.data.dtypes import FLOATING
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops.arguments import broadcast_shapes
from kernelry.ops.elementwise import where
from kernelry.ops.promotion import promote, shared_dtype
from kernelry.ops.reduction import sum_to
from kernelry.ops.sample_data import Rng, extremes, values

_KERNEL = "SelectGreater"
_INPUTS = ("a", "b", "then", "otherwise")


def where_greater(a: Any, b: Any, then: Any, otherwise: Any) -> Tensor:
    """`where(a > b, then, otherwise)`, for floats."""
    operands = promote(_KERNEL, a, b, then, otherwise)
    return dispatch(_KERNEL, dict(zip(_INPUTS, operands, strict=True)), {})


def _infer(inputs: Inputs, attrs: Attrs) -> Spec:
    shape = broadcast_shapes(_KERNEL, {name: spec.shape for name, spec in inputs.items()})
    return Spec(shape, shared_dtype(_KERNEL, inputs, FLOATING))


def _grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    a, b, then, otherwise = inputs.values()
    return {
        "then": lambda: sum_to(where_greater(a, b, dy, 0), then.shape),
        "otherwise": lambda: sum_to(where_greater(a, b, 0, dy), otherwise.shape),
    }


def _by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    a, b, then, otherwise = inputs.values()
    return where(a > b, then, otherwise)


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for shapes in (
        ((),) * 4,
        ((2, 3, 5),) * 4,
        ((5, 19), (), (5, 19), ()),
        ((), (3, 1), (21,), (2, 1, 1)),
        ((0, 3), (), (3,), ()),
    ):
        yield {name: values(rng, shape) for name, shape in zip(_INPUTS, shapes, strict=True)}, {}
    for length in (3, 1003):
        yield {name: extremes(rng, (length,)) for name in _INPUTS}, {}
    for dtype in FLOATING:
        yield {name: values(rng, (4, 5), dtype) for name in _INPUTS}, {}


register_op(
    _KERNEL,
    _INPUTS,
    infer=_infer,
    grad=_grad,
    decompositions=[Decomposition(_by_parts, needs=("Greater", "Select"))],
    samples=_samples,
    doc="then where a > b, else otherwise; all four broadcast.",
    kind="elementwise",
    properties=["jumps"],
)
