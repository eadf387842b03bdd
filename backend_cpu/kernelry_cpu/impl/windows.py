"""Sliding windows, and pooling over them."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from kernelry_cpu.impl.backend import Array, implements, widened
from kernelry_cpu.impl.movement import pad

Pair = tuple[int, int]


def window_cells(
    x: Array, window: Pair, fill: Any, strides: Pair, padding: tuple[Pair, Pair], dilations: Pair
) -> Iterator[Array]:
    """For each cell of the window, row by row, a view of what it sees at every output pixel."""
    if any(map(any, padding)):
        x = pad(x, ((0, 0), *padding, (0, 0)), fill)
    height, width = (max(0, x.shape[1 + i] - (window[i] - 1) * dilations[i]) for i in (0, 1))
    for top in range(0, window[0] * dilations[0], dilations[0]):
        for left in range(0, window[1] * dilations[1], dilations[1]):
            yield x[:, top : top + height : strides[0], left : left + width : strides[1]]


@implements("MaxPool")
def max_pool(x: Array, window: Pair, **geometry: Any) -> Array:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return reduce(np.maximum, window_cells(x, window, lowest, **geometry))


@implements("MaxPoolGrad", replaceable=True)
def max_pool_grad(
    x: Array, dy: Array, window: Pair, padding: tuple[Pair, Pair], **steps: Any
) -> Array:
    padded, left = pad(x, ((0, 0), *padding, (0, 0)), -np.inf), widened(dy)
    y = max_pool(x, window, padding=padding, **steps)
    dx = np.zeros(padded.shape, left.dtype)
    cells, shares = (
        window_cells(a, window, 0, padding=((0, 0),) * 2, **steps) for a in (padded, dx)
    )
    for cell, share in zip(cells, shares, strict=True):
        is_below = cell < y
        share += np.where(is_below, 0, left)
        left = np.where(is_below, left, 0)
    (top, _), (first, _) = padding
    return dx[:, top : top + x.shape[1], first : first + x.shape[2]].astype(x.dtype)


@implements("AvgPool")
def avg_pool(x: Array, window: Pair, **geometry: Any) -> Any:
    wide = widened(x)
    real_cells = np.ones((1, *x.shape[1:3], 1), wide.dtype)
    sums, counts = (
        reduce(np.add, window_cells(image, window, 0, **geometry)) for image in (wide, real_cells)
    )
    return (sums / counts).astype(x.dtype, copy=False)
