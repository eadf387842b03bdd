"""Ops that rearrange elements."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Dim, Length
from kernelry.engine.data.dtypes import ALL
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.execution.scope import current_scope
from kernelry.engine.registry.ops import register_op
from kernelry.ops import arguments
from kernelry.ops.arguments import normalize_axes, normalize_axis, require_canonical
from kernelry.ops.promotion import promote, shared_dtype
from kernelry.ops.reduction import sum_to
from kernelry.ops.sample_data import Rng, values

_NOTHING_TO_JOIN = "Concat: there is nothing to join. Pass at least one array."


def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements under `shape`, in which one length may be -1. `copy` changes nothing."""
    x = as_tensor("Reshape", x)
    lengths = arguments.integers("Reshape", "shape", shape)
    known = -math.prod(lengths)
    if lengths.count(-1) == 1 and known > 0 and x.size % known == 0:
        lengths = tuple(x.size // known if length == -1 else length for length in lengths)
    return dispatch("Reshape", {"x": x}, {"shape": lengths})


def operand_as(x: Tensor, shape: Shape) -> Tensor:
    """Reshape an operand for a kernel, such that a weight is still uploaded and packed once."""
    storage = x._storage
    if Dim.same(storage.spec.shape, shape):
        return x
    if current_scope().interceptors or storage.only_on_device:
        return reshape(x, shape)
    return Tensor(storage.alias(shape), x._device)


def result_as(y: Tensor, shape: Shape) -> Tensor:
    """Reshape a kernel's result, with no second kernel if it is on the host."""
    storage = y._storage
    if Dim.same(storage.spec.shape, shape):
        return y
    if current_scope().interceptors or storage.only_on_device:
        return reshape(y, shape)
    array = storage.read().reshape(shape)
    return Tensor(Storage(Spec(shape, storage.spec.dtype), array), y._device)


def along(x: Tensor, axis: int, index: Any) -> Tensor:
    """`x` indexed along one non-negative axis."""
    return x[(*[slice(None)] * axis, index)]


def squeeze(x: Any, /, axis: Any = None) -> Tensor:
    """`x` without the given axes of length 1: all of them for None, and none for `()`."""
    x = as_tensor("squeeze", x)
    # Lazy, since to compare a free length with 1 is a guard.
    ones = (i for i, length in enumerate(x.shape) if length == 1)
    axes = (*ones,) if axis is None else normalize_axes("squeeze", axis, x.ndim)
    if any(x.shape[i] != 1 for i in axes):
        raise ShapeError(
            f"squeeze: axis {axis} of shape {x.shape} does not have length 1. "
            f"Valid choices: {', '.join(map(str, ones)) or 'none'}."
        )
    return reshape(x, [length for i, length in enumerate(x.shape) if i not in axes])


def expand_dims(x: Any, /, axis: Any = 0) -> Tensor:
    """`x` with a new axis of length 1 at each given position of the result."""
    x = as_tensor("expand_dims", x)
    rank = x.ndim + len(arguments.integers("expand_dims", "axis", axis))
    axes, lengths = normalize_axes("expand_dims", axis, rank), iter(x.shape)
    return reshape(x, [1 if i in axes else next(lengths) for i in range(rank)])


def permute_dims(x: Any, /, axes: Any) -> Tensor:
    """Axis `i` of the result is axis `axes[i]` of `x`."""
    x = as_tensor("Transpose", x)
    perm = normalize_axes("Transpose", axes, x.ndim)
    return dispatch("Transpose", {"x": x}, {"perm": perm})


def broadcast_to(x: Any, /, shape: Any) -> Tensor:
    """`x` repeated along new axes, and along those of length 1, to fill `shape`."""
    inputs = {"x": as_tensor("BroadcastTo", x)}
    attrs = {"shape": arguments.checked_shape("BroadcastTo", shape)}
    return dispatch("BroadcastTo", inputs, attrs)


def tile(x: Any, repetitions: Any, /) -> Tensor:
    """`x` repeated whole, `repetitions[i]` times along axis `i`."""
    x = as_tensor("tile", x)
    counts = arguments.checked_shape("tile", repetitions)
    rank = max(x.ndim, len(counts))
    both = [*zip(*(arguments.with_rank(s, rank) for s in (counts, x.shape)), strict=True)]
    spread = reshape(x, [n for _, length in both for n in (1, length)])
    repeated = broadcast_to(spread, [n for pair in both for n in pair])
    return reshape(repeated, [count * length for count, length in both])


def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Tensor:
    """The arrays joined along `axis`, or flattened and joined for None."""
    if len(arrays) == 0:
        raise ShapeError(_NOTHING_TO_JOIN)
    tensors = promote("Concat", *arrays)
    if axis is None:
        tensors, axis = [reshape(x, x.size) for x in tensors], 0
    attrs = {"axis": normalize_axis("Concat", axis, tensors[0].ndim)}
    return dispatch("Concat", {"tensors": tuple(tensors)}, attrs)


def pad(x: Any, /, pad_width: Any, *, constant_values: Any = 0) -> Tensor:
    """`x` surrounded by one value. `pad_width` is an int, a pair, or a pair for each axis."""
    x = as_tensor("PadV2", x)
    fill = as_tensor("PadV2", constant_values, x.dtype)
    if fill.size != 1:
        raise ArgumentError(f"PadV2: constant_values has shape {fill.shape}. Use one number.")
    attrs = {
        "paddings": arguments.pad_pairs("PadV2", pad_width, x.ndim),
        # Through NumPy, so that a tensor which is being differentiated is refused.
        "constant_value": np.asarray(fill).item(),
    }
    return dispatch("PadV2", {"x": x}, attrs)


def pad_along(x: Tensor, axis: int, before: Length, after: Length, fill: float = 0) -> Tensor:
    widths = [(before, after) if i == axis else (0, 0) for i in range(x.ndim)]
    return pad(x, widths, constant_values=fill)


def _infer_reshape(inputs: Inputs, attrs: Attrs) -> Spec:
    x, shape = inputs["x"], arguments.integers("Reshape", "shape", attrs["shape"])
    require_canonical("Reshape", "shape", attrs["shape"], shape)
    if math.prod(shape) != x.size or any(length < 0 for length in shape):
        raise ShapeError(
            f"Reshape: x {x.shape} has {x.size} elements, which do not fill shape {shape}. "
            f"Use lengths whose product is {x.size}, with at most one -1."
        )
    return Spec(shape, x.dtype)


def _infer_transpose(inputs: Inputs, attrs: Attrs) -> Spec:
    x = inputs["x"]
    perm = normalize_axes("Transpose", attrs["perm"], x.ndim)
    require_canonical("Transpose", "perm", attrs["perm"], perm)
    if len(perm) != x.ndim:
        raise ShapeError(
            f"Transpose: axes {perm} do not fit x {x.shape}. Name each of its {x.ndim} axes once."
        )
    return Spec(tuple(x.shape[axis] for axis in perm), x.dtype)


def _infer_broadcast(inputs: Inputs, attrs: Attrs) -> Spec:
    x, shape = inputs["x"], arguments.checked_shape("BroadcastTo", attrs["shape"])
    require_canonical("BroadcastTo", "shape", attrs["shape"], shape)
    arguments.require_broadcasts_to("BroadcastTo", "x", x.shape, "shape", shape)
    return Spec(shape, x.dtype)


def _infer_concat(inputs: Inputs, attrs: Attrs) -> Spec:
    if not inputs["tensors"]:
        raise ShapeError(_NOTHING_TO_JOIN)
    dtype = shared_dtype("Concat", inputs, ALL)
    shapes = [spec.shape for spec in inputs["tensors"]]
    axis = normalize_axis("Concat", attrs["axis"], len(shapes[0]))
    require_canonical("Concat", "axis", attrs["axis"], axis)
    others = [(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes]
    if others.count(others[0]) < len(others):
        raise ShapeError(
            f"Concat: shapes {', '.join(map(str, shapes))} do not fit together. "
            f"They may differ along axis {axis} only."
        )
    joined = sum(shape[axis] for shape in shapes)
    return Spec((*shapes[0][:axis], joined, *shapes[0][axis + 1 :]), dtype)


def _infer_pad(inputs: Inputs, attrs: Attrs) -> Spec:
    x = inputs["x"]
    paddings = arguments.pairs("PadV2", "paddings", attrs["paddings"], x.ndim)
    require_canonical("PadV2", "paddings", attrs["paddings"], paddings)
    fill = attrs["constant_value"]
    is_number = isinstance(fill, int | float | complex)
    held = as_tensor("PadV2", fill, x.dtype).numpy().item() if is_number else None
    if held is None or (x.dtype.kind in "biu" and held != fill):
        raise ArgumentError(f"PadV2: constant_value is {fill!r}. Use one {x.dtype} number.")
    return Spec(tuple(n + sum(pair) for n, pair in zip(x.shape, paddings, strict=True)), x.dtype)


def _reshape_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    return {"x": reshape(dy, inputs["x"].shape)}


def _transpose_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    return {"x": permute_dims(dy, [attrs["perm"].index(axis) for axis in range(dy.ndim)])}


def _broadcast_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    return {"x": sum_to(dy, inputs["x"].shape)}


def _concat_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    axis = attrs["axis"]
    edges = accumulate((x.shape[axis] for x in inputs["tensors"]), initial=0)
    return {"tensors": tuple(along(dy, axis, slice(*ends)) for ends in pairwise(edges))}


def _pad_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    sides = zip(attrs["paddings"], inputs["x"].shape, strict=True)
    return {"x": dy[tuple(slice(before, before + length) for (before, _), length in sides)]}


def movement_samples(*cases: tuple[Shape, Attrs]) -> Any:
    """Samples for a kernel that only moves the elements of `x`, so takes any dtype."""

    def samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
        for shape, attrs in cases:
            yield {"x": values(rng, shape)}, attrs
        for dtype in (np.float64, np.int32, bool):
            yield {"x": values(rng, cases[0][0], dtype)}, cases[0][1]

    return samples


def _concat_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for shapes, axis in (
        ([(2, 3), (1, 3)], 0),
        ([(2, 3, 17), (2, 3, 1), (2, 3, 5)], 2),
        ([(3, 2, 5), (3, 0, 5), (3, 4, 5)], 1),
        ([(0, 2), (0, 3)], 1),
        ([(7,)], 0),
    ):
        for dtype in (np.float32, np.int32):
            yield {"tensors": tuple(values(rng, s, dtype) for s in shapes)}, {"axis": axis}


register_op(
    "Reshape",
    ("x",),
    {"shape": ()},
    infer=_infer_reshape,
    grad=_reshape_grad,
    samples=movement_samples(
        ((4, 2), {"shape": (2, 4)}),
        ((9, 1), {"shape": (3, 3, 1)}),
        ((1, 1), {"shape": ()}),
        ((0, 3), {"shape": (3, 0, 2)}),
    ),
    doc="The elements of x, in row-major order, under another shape.",
    kind="movement",
    properties=["shifts"],
)
register_op(
    "Transpose",
    ("x",),
    {"perm": ()},
    infer=_infer_transpose,
    grad=_transpose_grad,
    samples=movement_samples(
        ((5, 19), {"perm": (1, 0)}),
        ((2, 3, 7, 5), {"perm": (0, 2, 3, 1)}),
        ((3, 4, 17), {"perm": (1, 0, 2)}),
        ((2, 3, 2, 3, 2, 3, 2), {"perm": (6, 4, 2, 0, 5, 3, 1)}),
        ((), {"perm": ()}),
        ((0, 3), {"perm": (1, 0)}),
        ((2, 67), {"perm": (1, 0)}),
        ((67, 2), {"perm": (1, 0)}),
    ),
    doc="Axis i of the result is axis perm[i] of x.",
    kind="movement",
    properties=["shifts"],
)
register_op(
    "BroadcastTo",
    ("x",),
    {"shape": ()},
    infer=_infer_broadcast,
    grad=_broadcast_grad,
    samples=movement_samples(
        ((3, 1), {"shape": (2, 3, 19)}),
        ((), {"shape": (5, 3)}),
        ((17,), {"shape": (3, 17)}),
        ((1, 3), {"shape": (0, 3)}),
    ),
    doc="x repeated along new leading axes and axes of length 1.",
    kind="movement",
    properties=["any_layout"],
)
register_op(
    "Concat",
    ("tensors*",),
    {"axis": 0},
    infer=_infer_concat,
    grad=_concat_grad,
    samples=_concat_samples,
    doc="The tensors joined along axis.",
    kind="movement",
    properties=["any_layout"],
)
register_op(
    "PadV2",
    ("x",),
    {"paddings": (), "constant_value": 0},
    infer=_infer_pad,
    grad=_pad_grad,
    samples=movement_samples(
        ((2, 3), {"paddings": ((1, 0), (2, 3))}),
        ((1, 4, 5, 3), {"paddings": ((0, 0), (1, 2), (0, 1), (0, 0)), "constant_value": -2.5}),
        ((19,), {"paddings": ((0, 18),), "constant_value": -math.inf}),
        ((0, 2), {"paddings": ((1, 1), (0, 0)), "constant_value": 1.0}),
    ),
    doc="x with (before, after) elements of constant_value added along each axis.",
    kind="movement",
    properties=["any_layout"],
)
