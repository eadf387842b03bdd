"""Pooling over a sliding window."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelry.engine import dtypes
from kernelry.engine.conversion import as_tensor
from kernelry.engine.dispatch import dispatch
from kernelry.engine.dtypes import DType
from kernelry.engine.errors import ArgumentError
from kernelry.engine.op_registry import register_op
from kernelry.engine.spec import Attrs, Inputs, Spec
from kernelry.engine.tensor import Tensor
from kernelry.ops import windows
from kernelry.ops.arguments import require_canonical
from kernelry.ops.promotion import shared_dtype
from kernelry.ops.sample_data import Rng, values, with_one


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


def _misses_image(axis: int, length: int, outputs: int, attrs: Attrs) -> bool:
    """Whether a window's cells straddle the image, which takes a dilation above its length."""
    dilation, before = attrs["dilations"][axis], attrs["padding"][axis][0]
    starts = (i * attrs["strides"][axis] - before for i in range(outputs))
    return length < dilation and any(start % dilation >= length for start in starts)


def _declare(name: str, allowed: tuple[DType, ...], scaling: str, doc: str) -> None:
    def infer(inputs: Inputs, attrs: Attrs) -> Spec:
        x, window = inputs["x"].shape, windows.size_pair(name, "window", attrs["window"])
        require_canonical(name, "window", attrs["window"], window)
        size = windows.output_size(name, x, window, attrs)
        extents = tuple(map(windows.extent, window, attrs["dilations"]))
        too_wide = any(max(pair) >= n for pair, n in zip(attrs["padding"], extents, strict=True))
        if too_wide or any(_misses_image(axis, x[1 + axis], size[axis], attrs) for axis in (0, 1)):
            raise ArgumentError(
                f"{name}: padding {attrs['padding']} around x {x} leaves windows that hold only "
                f"padding. Use less than the window's extent {extents}, and dilations no larger "
                "than the image."
            )
        return Spec((x[0], *size, x[3]), shared_dtype(name, inputs, allowed))

    attrs = {"window": (1, 1), **windows.DEFAULT_ATTRS}
    register_op(name, ("x",), attrs, infer=infer, samples=_samples, scaling=scaling, doc=doc)


_declare("MaxPool", dtypes.REAL, "positive", "Each window's largest; padding is ignored.")
_declare("AvgPool", dtypes.FLOATING, "linear", "Each window's mean; padding is not counted.")
