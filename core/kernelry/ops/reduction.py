"""Ops that reduce over axes."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.execution.scope import current_scope
from kernelry.engine.registry.ops import Decomposition, Samples, register_op
from kernelry.ops.arguments import (
    normalize_axes,
    normalize_axis,
    real_number,
    require_canonical,
    with_rank,
)
from kernelry.ops.promotion import cast, fresh, in_dtype, promote, shared_dtype
from kernelry.ops.sample_data import Rng, values, with_one


def _reduce(kernel: str, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    axes = range(x.ndim) if axis is None else normalize_axes(kernel, axis, x.ndim)
    attrs = {"axes": tuple(sorted(axes)), "keep_dims": bool(keepdims)}
    return dispatch(kernel, {"x": x}, attrs)


def sum(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, or over all axes. Integers are summed in 64 bits."""
    return _reduce("Sum", accumulable("Sum", x, dtype), axis, keepdims)


def prod(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`, or over all axes. Integers are multiplied in 64 bits."""
    return _reduce("Prod", accumulable("Prod", x, dtype), axis, keepdims)


def accumulable(op: str, x: Any, dtype: Any) -> Tensor:
    y = as_tensor(op, x)
    wide = {"b": dtypes.int64, "i": dtypes.int64, "u": dtypes.uint64}.get(y.dtype.kind, y.dtype)
    return in_dtype(op, x, y, wide if dtype is None else dtypes.as_dtype(op, dtype))


def sum_to(dy: Tensor, shape: Shape) -> Tensor:
    """The gradient of an operand of `shape` that was broadcast to the shape of `dy`."""
    lengths = zip(with_rank(shape, dy.ndim), dy.shape, strict=True)
    if axes := tuple(axis for axis, (own, full) in enumerate(lengths) if own != full):
        dy = _reduce("Sum", dy, axes, keepdims=len(shape) == dy.ndim)
    return fresh(dy) if dy.shape == shape else dy.reshape(shape)


def mean(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, or over all axes."""
    if dtype is not None:
        x = accumulable("Mean", x, dtype)
    elif type(x) is not Tensor or x.dtype.kind not in "fc":
        (x,) = promote("Mean", x, inexact=True)
    return _reduce("Mean", x, axis, keepdims)


def max(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`, or over all axes; NaN if any is."""
    return _reduce("Max", as_tensor("Max", x), axis, keepdims)


def min(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`, or over all axes; NaN if any is."""
    return _reduce("Min", as_tensor("Min", x), axis, keepdims)


def all(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Whether every element over `axis`, or over all axes, is other than zero."""
    return _reduce("All", cast(as_tensor("All", x), dtypes.bool_), axis, keepdims)


def any(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Whether some element over `axis`, or over all axes, is other than zero."""
    return _reduce("Any", cast(as_tensor("Any", x), dtypes.bool_), axis, keepdims)


def count_nonzero(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    """How many elements over `axis`, or over all axes, are other than zero."""
    return sum(cast(as_tensor("count_nonzero", x), dtypes.bool_), axis=axis, keepdims=keepdims)


def var(x: Any, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The sum of squared distances from the mean, over their count less `correction`."""
    (x,) = promote("var", x, inexact=True)
    y = _variance("var", x, axis, correction, keepdims)
    return cast(y, x.dtype) if x.dtype.kind == "f" else y


def std(x: Any, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    (x,) = promote("std", x, inexact=True)
    variance = _variance("std", x, axis, correction, keepdims)
    if current_scope().interceptors:
        # The root's slope at 0 is infinite. Selecting drops it, where a factor of 0 would give NaN.
        varies = variance != 0
        y = _selected(varies, dispatch("Sqrt", {"x": _selected(varies, variance, 1)}, {}), 0)
    else:
        y = dispatch("Sqrt", {"x": variance}, {})
    return cast(y, x.dtype) if x.dtype.kind == "f" else y


def _selected(condition: Tensor, x: Tensor, otherwise: float) -> Tensor:
    """`where`, whose own module imports this one."""
    fill = as_tensor("Select", otherwise, x.dtype)
    return dispatch("Select", {"condition": condition, "a": x, "b": fill}, {})


def _variance(op: str, x: Tensor, axis: Any, correction: float, keepdims: bool) -> Tensor:
    axes = range(x.ndim) if axis is None else normalize_axes(op, axis, x.ndim)
    count, lost = math.prod(x.shape[i] for i in axes), real_number(op, "correction", correction)
    x = widened(x)
    center = mean(x, axis=axes, keepdims=True)
    if x.dtype.kind == "c" or current_scope().interceptors:
        squares = dispatch(
            "Square", {"x": abs(x - center) if x.dtype.kind == "c" else x - center}, {}
        )
    else:  # with no plan to fuse the two steps, this saves an array
        squares = dispatch("SquaredDifference", {"a": x, "b": center}, {})
    if not lost:
        return mean(squares, axis=axes, keepdims=keepdims)
    return sum(squares, axis=axes, keepdims=keepdims) / (count - lost if count > lost else math.nan)


def widened(x: Tensor) -> Tensor:
    """float16 as float32: its sums and counts would overflow long before their ratios do."""
    return cast(x, dtypes.float32) if x.dtype is dtypes.float16 else x


def argmax(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first largest element is along `axis`, or in the flattened `x`."""
    return _position("ArgMax", as_tensor("ArgMax", x), axis, keepdims)


def argmin(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first smallest element is along `axis`, or in the flattened `x`."""
    return _position("ArgMin", as_tensor("ArgMin", x), axis, keepdims)


def _position(kernel: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    return _reduce(
        kernel, x, None if axis is None else normalize_axis(kernel, axis, x.ndim), keepdims
    )


def _declare(
    name: str,
    allowed: tuple[DType, ...],
    doc: str,
    *,
    takes_empty: bool,
    result: DType | None = None,
    **traits: Any,
) -> None:
    def infer(inputs: Inputs, attrs: Attrs) -> Spec:
        x = inputs["x"]
        axes = tuple(sorted(normalize_axes(name, attrs["axes"], x.ndim)))
        require_canonical(name, "axes", attrs["axes"], axes)
        require_canonical(name, "keep_dims", attrs["keep_dims"], bool(attrs["keep_dims"]))
        if not takes_empty and 0 in (x.shape[axis] for axis in axes):
            raise ShapeError(
                f"{name}: x {x.shape} is empty along axes {axes}, so there is no element to "
                "choose. Reduce over axes of length 1 or more."
            )
        kept = [(i, n) for i, n in enumerate(x.shape) if attrs["keep_dims"] or i not in axes]
        shape = tuple(1 if i in axes else n for i, n in kept)
        dtype = shared_dtype(name, inputs, allowed)
        return Spec(shape, dtype if result is None else result)

    def samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
        for axes in ((0,), (3,), (1, 2), (0, 2), (0, 1, 2, 3), ()):
            yield {"x": values(rng, (2, 3, 5, 19))}, {"axes": axes, "keep_dims": len(axes) == 2}
        for special in (np.nan, np.inf, -np.inf):
            for axis in (0, 1):
                yield {"x": with_one(rng, (3, 1003), special)}, {"axes": (axis,)}
        yield {"x": -np.abs(values(rng, (3, 5))) - 1}, {"axes": (1,)}
        yield {"x": np.abs(values(rng, (3, 5))) + 1}, {"axes": (1,)}
        for axis in (0, 1) if takes_empty else (1,):
            yield {"x": values(rng, (0, 3))}, {"axes": (axis,)}
        for dtype in (dtypes.float16, dtypes.float64, dtypes.int32):
            if dtype in allowed:
                yield {"x": values(rng, (4, 5), dtype)}, {"axes": (1,)}

    attrs = {"axes": (), "keep_dims": False}
    traits.setdefault("samples", samples)
    register_op(name, ("x",), attrs, infer=infer, doc=doc, kind="reduction", **traits)


def _mean_by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    x = inputs["x"]
    total = _reduce("Sum", widened(x), attrs["axes"], attrs["keep_dims"])
    return cast(total / _count(x, attrs), x.dtype)


def _count(x: Tensor, attrs: Attrs) -> Length:
    return math.prod(x.shape[axis] for axis in attrs["axes"])


def _with_kept_axes(y: Tensor, x: Tensor, attrs: Attrs) -> Tensor:
    shape = tuple(1 if axis in attrs["axes"] else n for axis, n in enumerate(x.shape))
    return y if y.shape == shape else y.reshape(shape)


def _sum_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    x = inputs["x"]
    return {"x": dispatch("BroadcastTo", {"x": _with_kept_axes(dy, x, attrs)}, {"shape": x.shape})}


def _mean_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    share = cast(widened(dy) / (_count(inputs["x"], attrs) or 1), dy.dtype)
    return _sum_grad(share, inputs, outputs, attrs)


def _extreme_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    """Elements that tie, or are NaN, share the gradient. The rest get 0 even if it is infinite."""
    x, share = inputs["x"], widened(_with_kept_axes(dy, inputs["x"], attrs))
    chosen = (x == _with_kept_axes(outputs[0], x, attrs)) | (x != x)
    ties = sum(cast(chosen, share.dtype), axis=attrs["axes"], keepdims=True)
    return {"x": cast(_selected(chosen, share / ties, 0), x.dtype)}


def _prod_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    """The product of all the others, with no division, since an element may be zero."""
    x, axes = inputs["x"], attrs["axes"]
    order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
    moved = x.transpose(order)
    rows = moved.reshape(_count(x, attrs), *moved.shape[len(axes) :])
    before, after = (_earlier_products(side) for side in (rows, rows[::-1]))
    others = (before * after[::-1]).reshape(moved.shape).transpose(np.argsort(order))
    return {"x": others * _with_kept_axes(dy, x, attrs)}


def _earlier_products(rows: Tensor) -> Tensor:
    attrs = {"paddings": ((1, 0), *[(0, 0)] * (rows.ndim - 1)), "constant_value": 1}
    return dispatch("PadV2", {"x": rows}, attrs)[:-1].cumprod(0)


def _samples_of(*sample_dtypes: DType) -> Samples:
    def samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
        for dtype, axes in product(sample_dtypes, ((0,), (2,), (0, 2), ())):
            yield {"x": values(rng, (2, 3, 2), dtype)}, {"axes": axes, "keep_dims": len(axes) == 2}
        yield {"x": np.array([[1, 0, 2], [0, 0, 3], [4, 5, 6]], sample_dtypes[0])}, {"axes": (1,)}
        yield {"x": values(rng, (0, 3), sample_dtypes[0])}, {"axes": (0,)}

    return samples


_declare(
    "Sum",
    dtypes.NUMERIC,
    "The sum over axes.",
    takes_empty=True,
    scaling="linear",
    grad=_sum_grad,
    properties=["stepwise"],
)
_declare(
    "Mean",
    dtypes.INEXACT,
    "The mean over axes.",
    takes_empty=True,
    scaling="linear",
    grad=_mean_grad,
    decompositions=[Decomposition(_mean_by_parts, needs=("Sum", "RealDiv"))],
    properties=["stepwise", "shifts"],
)
_declare(
    "Prod",
    dtypes.NUMERIC,
    "The product over axes.",
    takes_empty=True,
    grad=_prod_grad,
    samples=_samples_of(dtypes.float32, dtypes.int32),
    properties=["stepwise"],
)
for _name, _which in (("Max", "largest"), ("Min", "smallest")):
    _declare(
        _name,
        dtypes.ORDERED,
        f"The {_which} over axes.",
        takes_empty=False,
        scaling="positive",
        grad=_extreme_grad,
        properties=["stepwise", "picks", "shifts"],
    )
    _declare(
        f"Arg{_name}",
        dtypes.ORDERED,
        f"The position of the first {_which}, or of the first NaN, in the flattened axes.",
        takes_empty=False,
        result=dtypes.int64,
    )
for _name in ("All", "Any"):
    _declare(
        _name,
        (dtypes.bool_,),
        f"Whether {_name.lower()} over axes are true.",
        takes_empty=True,
        samples=_samples_of(dtypes.bool_),
        properties=["stepwise"],
    )
