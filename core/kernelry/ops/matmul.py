"""Matrix products."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import NUMERIC
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.ops.arguments import broadcast_shapes, require_canonical
from kernelry.ops.epilogue import Epilogue, declare_product
from kernelry.ops.manipulation import broadcast_to, operand_as, reshape, result_as
from kernelry.ops.promotion import promote_named, shared_dtype
from kernelry.ops.reduction import sum_to
from kernelry.ops.sample_data import Rng, values, with_one


def matmul(a: Any, b: Any, /) -> Tensor:
    """The matrix product over the last two axes; the others broadcast."""
    return transposed_matmul(a, b)


def transposed_matmul(
    a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    attrs = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    a, b = promote_named("BatchMatMul", {"a": a, "b": b}).values()
    inputs, shape = as_batches("BatchMatMul", a, b, attrs)
    return result_as(dispatch("BatchMatMul", inputs, attrs), shape)


def fused_matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str = "linear",
    prelu_weights: Any = None,
    leakyrelu_alpha: float = 0.2,
) -> Tensor:
    """`activation(a @ b + bias)`. The bias and the PReLU weights broadcast against the result."""
    op = "_FusedMatMul"
    attrs: dict[str, Any] = {"transpose_a": bool(transpose_a), "transpose_b": bool(transpose_b)}
    plain = type(activation) is str and type(leakyrelu_alpha) is float and prelu_weights is None
    if plain and _is_dense_layer(a, b, bias, transpose_b):
        # The kernel's rule checks the rest, once. The steps below would slow one row by a sixth
        # in benchmarks/matmul.py.
        inputs, shape = as_batches(op, a, b, attrs)
        if bias is not None:
            inputs["bias"] = bias
        attrs["activation"], attrs["leakyrelu_alpha"] = activation, leakyrelu_alpha
        return result_as(dispatch(op, inputs, attrs), shape)
    weights = prelu_weights if activation == "prelu" else None
    given = promote_named(op, {"a": a, "b": b}, bias=bias, prelu_weights=weights)
    epilogue = Epilogue.checked(op, given, activation, leakyrelu_alpha)
    inputs, shape = as_batches(op, given["a"], given["b"], attrs)
    inside, rest = epilogue.split(op, shape, len(shape) - 1 if given["b"].ndim > 1 else None)
    y = dispatch(op, inputs | inside.inputs, {**attrs, **inside.attrs})
    return rest.apply(result_as(y, shape))


def _is_dense_layer(a: Any, b: Any, bias: Any, transpose_b: bool) -> bool:
    """Whether these are two matrices and a vector that need no promotion and no broadcast."""
    if type(a) is not Tensor or type(b) is not Tensor:
        return False
    (left, dtype), (right, other) = a._storage.spec, b._storage.spec
    if len(left) != 2 or len(right) != 2 or dtype is not other:
        return False
    columns = right[:1] if transpose_b else right[1:]
    return bias is None or (type(bias) is Tensor and bias._storage.spec == (columns, dtype))


def as_batches(op: str, a: Tensor, b: Tensor, attrs: Attrs) -> tuple[dict[str, Tensor], Shape]:
    """The operands at rank 3, and the shape that their product has for the caller."""
    if a.ndim == b.ndim == 2:
        left, right = a.shape, b.shape
        size = _product_size(op, left, right, left, right, attrs)
        return {"a": operand_as(a, (1, *left)), "b": operand_as(b, (1, *right))}, size
    if a.ndim == 0 or b.ndim == 0:
        raise ShapeError(
            f"{op}: a {a.shape} and b {b.shape} must each have an axis. "
            "To scale by a number, use kr.multiply."
        )
    # A vector is a row on the left and a column on the right, whatever the flags say.
    a_matrix = a.shape[-2:] if a.ndim > 1 else _oriented((1, a.size), attrs["transpose_a"])
    b_matrix = b.shape[-2:] if b.ndim > 1 else _oriented((b.size, 1), attrs["transpose_b"])
    rows, columns = _product_size(op, a.shape, b.shape, a_matrix, b_matrix, attrs)
    batch = broadcast_shapes(op, {"the batch axes of a": a.shape[:-2], "of b": b.shape[:-2]})

    def flattened(x: Tensor, matrix: Shape) -> Tensor:
        if math.prod(x.shape[:-2]) not in (1, math.prod(batch)):
            x = broadcast_to(x, (*batch, *matrix))
        return operand_as(x, (math.prod(x.shape[:-2]), *matrix))

    shape = (*batch, *([rows] if a.ndim > 1 else []), *([columns] if b.ndim > 1 else []))
    return {"a": flattened(a, a_matrix), "b": flattened(b, b_matrix)}, shape


def _oriented(matrix: Shape, transposed: bool) -> Shape:
    return matrix[::-1] if transposed else matrix


def _product_size(
    op: str, a: Shape, b: Shape, a_matrix: Shape, b_matrix: Shape, attrs: Attrs
) -> tuple[Length, Length]:
    rows, a_depth = _oriented(a_matrix, attrs["transpose_a"])
    b_depth, columns = _oriented(b_matrix, attrs["transpose_b"])
    if a_depth != b_depth:
        flipped = "".join(f" with {name}" for name in ("transpose_a", "transpose_b") if attrs[name])
        hint = " Transposing b would fit." if a_depth == columns else ""
        raise ShapeError(
            f"{op}: a {a} and b {b}{flipped} do not multiply: a has {a_depth} columns and b has "
            f"{b_depth} rows, which must be equal.{hint}"
        )
    return rows, columns


def _infer(op: str, inputs: Inputs, attrs: Attrs) -> Spec:
    return Spec(batch_product_shape(op, inputs, attrs), shared_dtype(op, inputs, NUMERIC))


def batch_product_shape(op: str, inputs: Inputs, attrs: Attrs) -> Shape:
    a, b = inputs["a"].shape, inputs["b"].shape
    if len(a) != 3 or len(b) != 3:
        raise ShapeError(
            f"{op}: the kernel takes a and b of rank 3, not {a} and {b}. "
            "kr.matmul and kr.fused.matmul take any rank."
        )
    for name in ("transpose_a", "transpose_b"):
        require_canonical(op, name, attrs[name], bool(attrs[name]))
    batch = broadcast_shapes(op, {"the batch axis of a": a[:1], "of b": b[:1]})
    return (*batch, *_product_size(op, a, b, a[1:], b[1:], attrs))


def _summed_product(a: Tensor, flip_a: bool, b: Tensor, flip_b: bool, shape: Shape) -> Tensor:
    """The gradient of an operand of `shape`, which sums over the batch if that was broadcast."""
    if shape[0] < a.shape[0] == b.shape[0] and flip_a and not flip_b:
        # The batch joins the depth, and no product of each pair is ever stored.
        a, b = (reshape(x, (1, x.shape[0] * x.shape[1], x.shape[2])) for x in (a, b))
    attrs = {"transpose_a": flip_a, "transpose_b": flip_b}
    return sum_to(dispatch("BatchMatMul", {"a": a, "b": b}, attrs), shape)


def _a_gradient(dy: Tensor, a: Tensor, b: Tensor, attrs: Attrs) -> Tensor:
    if attrs["transpose_a"]:
        return _summed_product(b, attrs["transpose_b"], dy, True, a.shape)
    return _summed_product(dy, False, b, not attrs["transpose_b"], a.shape)


def _b_gradient(dy: Tensor, a: Tensor, b: Tensor, attrs: Attrs) -> Tensor:
    if attrs["transpose_b"]:
        return _summed_product(dy, True, a, attrs["transpose_a"], b.shape)
    return _summed_product(a, not attrs["transpose_a"], dy, False, b.shape)


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    # a's batch, b's batch, rows, depth, columns
    sizes = [(1, 1, 4, 4, 4), (3, 3, 5, 7, 3), (2, 1, 13, 9, 17), (1, 2, 1, 33, 70)]
    for size, flip_a, flip_b in product(sizes, (False, True), (False, True)):
        a = values(rng, (size[0], *_oriented(size[2:4], flip_a)))
        b = values(rng, (size[1], *_oriented(size[3:], flip_b)))
        yield {"a": a, "b": b / 3}, {"transpose_a": flip_a, "transpose_b": flip_b}
    for rows, depth, columns in ((67, 131, 129), (37, 1, 1), (0, 3, 2), (2, 0, 2), (2, 3, 0)):
        yield {"a": values(rng, (1, rows, depth)), "b": values(rng, (1, depth, columns)) / 9}, {}
    for special in (np.nan, np.inf):
        yield {"a": with_one(rng, (1, 5, 3), special), "b": values(rng, (1, 3, 19))}, {}
    for dtype in (np.float16, np.float64, np.int32):
        yield {"a": values(rng, (2, 3, 5), dtype), "b": values(rng, (2, 5, 4), dtype)}, {}


declare_product(
    "BatchMatMul",
    "_FusedMatMul",
    ("a", "b"),
    {"transpose_a": False, "transpose_b": False},
    infer=_infer,
    gradients=(_a_gradient, _b_gradient),
    samples=_samples,
    doc="a[i] @ b[i] for a and b of rank 3; a batch of 1 broadcasts.",
)
