"""Pooling over a sliding window."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Length, fixed_range
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.execution.scope import current_scope
from kernelry.engine.registry.names import NewName
from kernelry.engine.registry.ops import Decomposition, op_named, register_op
from kernelry.ops import windows
from kernelry.ops.arguments import require_canonical
from kernelry.ops.creation import zeros
from kernelry.ops.gating import where_greater
from kernelry.ops.promotion import cast, shared_dtype
from kernelry.ops.reduction import widened
from kernelry.ops.sample_data import Rng, values, with_one
from kernelry.ops.window_gradients import pool_cells, spread

MAX_POOL_GRAD = NewName("MaxPoolGrad")


def max_pool(
    x: Any, window: Any, *, strides: Any = None, padding: Any = "valid", dilations: Any = 1
) -> Tensor:
    """The largest value in each window of NHWC images. `strides` defaults to the window."""
    return _pool("MaxPool", x, window, strides, padding, dilations)


def avg_pool(
    x: Any, window: Any, *, strides: Any = None, padding: Any = "valid", dilations: Any = 1
) -> Tensor:
    """The mean of each window of NHWC images, never counting padding."""
    return _pool("AvgPool", x, window, strides, padding, dilations)


def _pool(op: str, x: Any, window: Any, strides: Any, padding: Any, dilations: Any) -> Tensor:
    layout = windows.ImageLayout(op, as_tensor(op, x))
    window = windows.size_pair(op, "window", window)
    geometry = (window if strides is None else strides, padding, dilations)
    attrs = windows.window_attrs(op, layout.nhwc.shape[1:3], window, *geometry)
    return layout.restore(dispatch(op, {"x": layout.nhwc}, {"window": window, **attrs}))


def _max_pool_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    if dy.size == 0:
        return {}
    given = {"x": inputs["x"], "dy": dy}
    # Plans compile the pieces, which then fuse with their neighbours and use every thread.
    if current_scope().interceptors:
        return {"x": _by_axes(given, attrs, outputs[0])}
    return {"x": dispatch(MAX_POOL_GRAD, given, attrs)}


def _by_axes(inputs: Inputs, attrs: Attrs, y: Tensor | None = None) -> Tensor:
    """A window's largest is the largest of its rows' largest, so each axis is undone alone."""
    x, dy = inputs["x"], inputs["dy"]
    if dy.size == 0:
        return zeros(x.shape, dtype=x.dtype)
    y = dispatch("MaxPool", {"x": x}, attrs) if y is None else y
    rows_only = {name: ((0, 0) if name == "padding" else 1, attrs[name][1]) for name in attrs}
    row_peaks = dispatch("MaxPool", {"x": x}, rows_only)
    return _to_first_peak(_to_first_peak(dy, row_peaks, y, 1, attrs), x, row_peaks, 2, attrs)


def _to_first_peak(dy: Tensor, x: Tensor, peaks: Tensor, axis: int, attrs: Attrs) -> Tensor:
    """Each window's gradient goes whole to the first cell along `axis` that holds its peak."""
    shares = []
    for cell in pool_cells(x, axis, peaks.shape[axis], attrs, -math.inf)[:-1]:
        shares.append(where_greater(peaks, cell, 0, dy))
        dy = where_greater(peaks, cell, dy, 0)
    return spread([*shares, dy], axis, x.shape[axis], attrs)


def _avg_pool_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    if dy.size == 0:
        return {}
    shape = inputs["x"].shape
    counts = np.outer(*(_real_cells(i, shape[1 + i], dy.shape[1 + i], attrs) for i in (0, 1)))
    wide = widened(dy)  # a count may be beyond float16
    dx = cast(wide / as_tensor("AvgPool", counts[..., None], wide.dtype), dy.dtype)
    for axis in (1, 2):
        dx = spread([dx] * attrs["window"][axis - 1], axis, shape[axis], attrs)
    return {"x": dx}


def _real_cells(axis: int, length: Length, outputs: Length, attrs: Attrs) -> Any:
    """How many cells of each window along `axis` are not padding."""
    starts = fixed_range(outputs) * attrs["strides"][axis] - attrs["padding"][axis][0]
    positions = starts[:, None] + np.arange(attrs["window"][axis]) * attrs["dilations"][axis]
    return ((positions >= 0) & (positions < length)).sum(axis=1)


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    padded = {"window": (3, 3), "strides": (2, 2), "padding": ((1, 1), (1, 1))}
    for shape, attrs in (
        ((1, 4, 4, 1), {"window": (2, 2), "strides": (2, 2)}),
        ((2, 7, 19, 17), padded),
        ((1, 5, 9, 3), {"window": (1, 4), "strides": (2, 1), "padding": ((0, 0), (3, 1))}),
        ((1, 6, 5, 32), {"window": (6, 5)}),
        ((1, 9, 8, 5), {"window": (3, 2), "dilations": (2, 3), "padding": ((2, 1), (0, 2))}),
        ((0, 4, 4, 2), {"window": (2, 2)}),
    ):
        yield {"x": values(rng, shape)}, attrs
    shape = (1, 5, 5, 3)
    yield {"x": -np.abs(values(rng, shape)) - 1}, padded
    yield {"x": np.full(shape, -np.inf, np.float32)}, padded
    yield {"x": with_one(rng, shape, np.nan)}, padded
    for dtype in (np.float16, np.float64):
        yield {"x": values(rng, shape, dtype)}, padded
    # Past a tile's edge in rows, columns and channels, and small in all else.
    for shape in ((1, 69, 2, 1), (1, 2, 69, 1), (1, 2, 2, 67)):
        yield {"x": values(rng, shape)}, padded
    yield {"x": values(rng, (1, 8, 7, 2))}, {"window": (7, 7)}


def _misses_image(axis: int, length: Length, outputs: Length, attrs: Attrs) -> bool:
    """Whether a window's cells straddle the image, which takes a dilation above its length."""
    dilation, before = attrs["dilations"][axis], attrs["padding"][axis][0]
    stride = attrs["strides"][axis]
    return length < dilation and any(
        (i * stride - before) % dilation >= length for i in range(outputs)
    )


def _declare(name: str, allowed: tuple[DType, ...], doc: str, **traits: Any) -> None:
    def infer(inputs: Inputs, attrs: Attrs) -> Spec:
        x, window = inputs["x"].shape, windows.size_pair(name, "window", attrs["window"])
        require_canonical(name, "window", attrs["window"], window)
        size = windows.output_size(name, x, window, attrs)
        extents = tuple(map(windows.extent, window, attrs["dilations"]))
        too_wide = any(
            pad >= n for pair, n in zip(attrs["padding"], extents, strict=True) for pad in pair
        )
        if too_wide or any(_misses_image(axis, x[1 + axis], size[axis], attrs) for axis in (0, 1)):
            raise ArgumentError(
                f"{name}: padding {attrs['padding']} around x {x} leaves windows that hold only "
                f"padding. Use less than the window's extent {extents}, and dilations no larger "
                "than the image."
            )
        return Spec((x[0], *size, x[3]), shared_dtype(name, inputs, allowed))

    attrs = {"window": (1, 1), **windows.DEFAULT_ATTRS}
    register_op(name, ("x",), attrs, infer=infer, samples=_samples, doc=doc, **traits)


_declare(
    "MaxPool",
    dtypes.REAL,
    "Each window's largest; padding is ignored.",
    scaling="positive",
    grad=_max_pool_grad,
    properties=["picks", "shifts"],
)
_declare(
    "AvgPool",
    dtypes.FLOATING,
    "Each window's mean; padding is not counted.",
    scaling="linear",
    grad=_avg_pool_grad,
    properties=["shifts"],
)


def _infer_grad(inputs: Inputs, attrs: Attrs) -> Spec:
    x, dtype = inputs["x"], shared_dtype(MAX_POOL_GRAD, inputs, dtypes.FLOATING)
    (pooled,) = op_named("MaxPool").output_specs({"x": x}, attrs)
    if (shape := inputs["dy"].shape) != pooled.shape:
        raise ShapeError(f"{MAX_POOL_GRAD}: dy is {shape}. Pass the pool's shape, {pooled.shape}.")
    return Spec(x.shape, dtype)


def _grad_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for inputs, attrs in islice(_samples(rng), 7):
        x: Any = np.round(inputs["x"])  # so that cells tie
        attrs = {**windows.DEFAULT_ATTRS, **attrs}
        size = windows.output_size(MAX_POOL_GRAD, x.shape, attrs["window"], attrs)
        yield {"x": x, "dy": values(rng, (len(x), *size, x.shape[3]))}, attrs


register_op(
    MAX_POOL_GRAD,
    ("x", "dy"),
    {"window": (1, 1), **windows.DEFAULT_ATTRS},
    infer=_infer_grad,
    decompositions=[Decomposition(_by_axes, needs=("MaxPool", "SelectGreater", "Add"))],
    samples=_grad_samples,
    doc="MaxPool's gradient by x. Each dy goes to the first cell of its window, row by row, that "
    "holds the largest. If that is NaN or minus infinity, it goes to any one cell or to none.",
    layer=True,
)
