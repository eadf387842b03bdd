"""Ops that reduce over axes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelry.engine import dtypes
from kernelry.engine.conversion import as_tensor
from kernelry.engine.dispatch import dispatch
from kernelry.engine.dtypes import DType
from kernelry.engine.errors import ShapeError
from kernelry.engine.op_registry import Decomposition, register_op
from kernelry.engine.spec import Attrs, Inputs, Spec
from kernelry.engine.tensor import Tensor
from kernelry.ops.arguments import normalize_axes, require_canonical
from kernelry.ops.promotion import cast, promote, shared_dtype
from kernelry.ops.sample_data import Rng, values, with_one


def _reduce(kernel: str, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    axes = range(x.ndim) if axis is None else normalize_axes(kernel, axis, x.ndim)
    attrs = {"axes": tuple(sorted(axes)), "keep_dims": bool(keepdims)}
    return dispatch(kernel, {"x": x}, attrs)


def sum(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, or over all axes. Integers are summed in 64 bits."""
    x = as_tensor("Sum", x)
    widened = {"b": dtypes.int64, "i": dtypes.int64, "u": dtypes.uint64}.get(x.dtype.kind, x.dtype)
    dtype = widened if dtype is None else dtypes.as_dtype("Sum", dtype)
    return _reduce("Sum", cast(x, dtype), axis, keepdims)


def mean(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, or over all axes."""
    return _reduce("Mean", promote("Mean", x, inexact=True)[0], axis, keepdims)


def max(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`, or over all axes; NaN if any is."""
    return _reduce("Max", as_tensor("Max", x), axis, keepdims)


def min(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`, or over all axes; NaN if any is."""
    return _reduce("Min", as_tensor("Min", x), axis, keepdims)


def _declare(
    name: str, allowed: tuple[DType, ...], doc: str, *, takes_empty: bool, **traits: Any
) -> None:
    def infer(inputs: Inputs, attrs: Attrs) -> Spec:
        x = inputs["x"]
        axes = tuple(sorted(normalize_axes(name, attrs["axes"], x.ndim)))
        require_canonical(name, "axes", attrs["axes"], axes)
        require_canonical(name, "keep_dims", attrs["keep_dims"], bool(attrs["keep_dims"]))
        if not takes_empty and any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(
                f"{name}: x {x.shape} is empty along axes {axes}, so there is no element to "
                "choose. Reduce over axes of length 1 or more."
            )
        kept = [(i, n) for i, n in enumerate(x.shape) if attrs["keep_dims"] or i not in axes]
        shape = tuple(1 if i in axes else n for i, n in kept)
        return Spec(shape, shared_dtype(name, inputs, allowed))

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
    register_op(name, ("x",), attrs, infer=infer, samples=samples, doc=doc, **traits)


def _mean_by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    x = inputs["x"]
    # A float16 sum would overflow long before the mean does.
    wide = dtypes.float32 if x.dtype is dtypes.float16 else x.dtype
    total = _reduce("Sum", cast(x, wide), attrs["axes"], attrs["keep_dims"])
    return cast(total / math.prod(x.shape[axis] for axis in attrs["axes"]), x.dtype)


_declare("Sum", dtypes.NUMERIC, "The sum over axes.", takes_empty=True, scaling="linear")
_declare(
    "Mean",
    dtypes.INEXACT,
    "The mean over axes.",
    takes_empty=True,
    scaling="linear",
    decompositions=[Decomposition(_mean_by_parts, needs=("Sum", "RealDiv"))],
)
_declare("Max", dtypes.ORDERED, "The largest over axes.", takes_empty=False, scaling="positive")
_declare("Min", dtypes.ORDERED, "The smallest over axes.", takes_empty=False, scaling="positive")

REDUCTIONS = frozenset({"Sum", "Mean", "Max", "Min"})
