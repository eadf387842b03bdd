"""The product of bytes, which is all that a device needs to carry a quantized network."""

import operator
from collections.abc import Iterator
from functools import partial, reduce
from itertools import product

import numpy as np

from kernelry.engine.data.dtypes import DType, float32, int8, int32, require_dtype, uint8
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.names import NewName
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops import reduction
from kernelry.ops.creation import asarray
from kernelry.ops.manipulation import along, operand_as
from kernelry.ops.matmul import batch_product_shape
from kernelry.ops.promotion import cast
from kernelry.ops.quantized.levels import BYTES, flipped, random_levels
from kernelry.ops.sample_data import Rng

INTEGER_MATMUL = NewName("IntegerMatMul")
TRANSPOSES: Attrs = {"transpose_a": False, "transpose_b": False}
# float32 holds every partial sum of this many products of 9-bit integers exactly.
EXACT_TERMS = 256
Pair = tuple[DType, DType]
# What units take, of which a device needs only one.
PAIRS: tuple[Pair, ...] = ((int8, int8), (uint8, int8), (uint8, uint8))


def _depth_axes(attrs: Attrs) -> tuple[int, int]:
    return 1 if attrs["transpose_a"] else 2, 2 if attrs["transpose_b"] else 1


def centred_product(
    a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None, attrs: Attrs
) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)`, from the product of the bytes and the sums of their lines.

    The zero points are int32 that broadcast against the result.
    """
    y = dispatch(INTEGER_MATMUL, {"a": a, "b": b}, {name: attrs[name] for name in TRANSPOSES})
    a_axis, b_axis = _depth_axes(attrs)
    if a_zero is not None:
        columns = operand_as(_sums(b, b_axis), (b.shape[0], 1, y.shape[2]))
        y = y - a_zero * (columns if b_zero is None else columns - b_zero * b.shape[b_axis])
    if b_zero is not None:
        y = y - b_zero * operand_as(_sums(a, a_axis), (a.shape[0], y.shape[1], 1))
    return y


def _sums(x: Tensor, axis: int) -> Tensor:
    return reduction.sum(cast(x, int32), axis=axis, dtype=int32)


def exact_product(a: Tensor, b: Tensor, attrs: Attrs) -> Tensor:
    """Of whole floats under 256, as int32: in parts of the depth that float32 sums exactly."""
    (a_axis, b_axis), flags = _depth_axes(attrs), {name: attrs[name] for name in TRANSPOSES}
    if a.shape[a_axis] <= EXACT_TERMS:
        return cast(dispatch("BatchMatMul", {"a": a, "b": b}, flags), int32)
    runs = (slice(i, i + EXACT_TERMS) for i in range(0, a.shape[a_axis], EXACT_TERMS))
    parts = (exact_product(along(a, a_axis, run), along(b, b_axis, run), flags) for run in runs)
    return reduce(operator.add, parts)


def _flipped_to(pair: Pair, inputs: Inputs, attrs: Attrs) -> Tensor:
    given = [(inputs[name], dtype) for name, dtype in zip("ab", pair, strict=True)]
    a, b = (flipped(*each) for each in given)
    a_zero, b_zero = (
        None if x.dtype == dtype else asarray(np.int32(-128 if dtype == int8 else 128))
        for x, dtype in given
    )
    return centred_product(a, b, a_zero, b_zero, attrs)


def _in_floats(inputs: Inputs, attrs: Attrs) -> Tensor:
    return exact_product(cast(inputs["a"], float32), cast(inputs["b"], float32), attrs)


def _infer(inputs: Inputs, attrs: Attrs) -> Spec:
    for name, x in inputs.items():
        require_dtype(f"{INTEGER_MATMUL} ({name})", x.dtype, BYTES)
    return Spec(batch_product_shape(INTEGER_MATMUL, inputs, attrs), int32)


def matmul_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    # The batches of a and b, the rows, the depth and the columns; the operands that are transposed.
    cases = (
        ((1, 1, 3, 4, 5), ""),
        ((2, 1, 13, 35, 67), "b"),
        ((2, 2, 7, 600, 17), "a"),
        ((1, 3, 1, 64, 32), "ab"),
        ((1, 1, 2, 0, 3), ""),
        ((1, 1, 0, 4, 3), ""),
    )
    for i, (kinds, (sizes, flips)) in enumerate(product(product(BYTES, BYTES), cases)):
        a_batch, b_batch, rows, depth, columns = sizes
        a = (depth, rows) if "a" in flips else (rows, depth)
        b = (columns, depth) if "b" in flips else (depth, columns)
        if i < len(cases) or (rows and depth):
            inputs = {
                "a": random_levels(rng, (a_batch, *a), kinds[0]),
                "b": random_levels(rng, (b_batch, *b), kinds[1]),
            }
            yield inputs, {"transpose_a": "a" in flips, "transpose_b": "b" in flips}


register_op(
    INTEGER_MATMUL,
    ("a", "b"),
    TRANSPOSES,
    infer=_infer,
    decompositions=[
        *(Decomposition(partial(_flipped_to, x), (INTEGER_MATMUL,), direct=True) for x in PAIRS),
        Decomposition(_in_floats, ("BatchMatMul",)),
    ],
    samples=matmul_samples,
    doc="BatchMatMul of int8 or uint8, in any mix, to exact int32 sums. Those wrap around, which "
    "takes a depth of over 33,025.",
    kind="product",
    weights=("b",),
)
