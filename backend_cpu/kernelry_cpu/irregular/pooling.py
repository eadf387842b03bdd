"""The max pool's gradient in one pass: each window finds its first peak, and adds its dy there."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.impl.windows import Pair
from kernelry_cpu.irregular.compiling import compiled, dense, takes_over, unsigned

# NumPy takes about 5 ms for so many, and a training run makes thousands of calls.
_MIN_CELLS = 1 << 20


def _is_worth_it(call: kr.Call) -> bool:
    height, width = call.attrs["window"]
    return bool(call.inputs["dy"].size * height * width >= _MIN_CELLS)


def _samples(rng: Any) -> Iterator[Any]:
    x, dy = (rng.standard_normal((2, n, n, 67), np.float32) for n in (61, 31))
    yield {"x": x, "dy": dy}, {"window": (3, 3), "strides": (2, 2), "padding": ((1, 1), (1, 1))}


@takes_over("MaxPoolGrad", _is_worth_it, ["float32", "float64"], _samples)
def max_pool_grad(
    x: Array, dy: Array, window: Pair, strides: Pair, padding: tuple[Pair, Pair], dilations: Pair
) -> Array:
    dx, before = np.zeros(x.shape, x.dtype), (padding[0][0], padding[1][0])
    _to_first_peaks(dense(x), dense(dy), dx, window, strides, before, dilations)
    return dx


@compiled
def _to_first_peaks(
    x: Array, dy: Array, dx: Array, window: Pair, steps: Pair, before: Pair, gaps: Pair
) -> None:
    images, height, width, channels = x.shape
    peaks, places = np.empty(channels, x.dtype), np.empty(channels, np.uint64)
    flat = dx.reshape(-1)
    for image, i, j in np.ndindex(images, dy.shape[1], dy.shape[2]):
        is_first = True
        for down, across in np.ndindex(window):
            row = i * steps[0] + down * gaps[0] - before[0]
            column = j * steps[1] + across * gaps[1] - before[1]
            if 0 <= row < height and 0 <= column < width:
                place = unsigned(((image * height + row) * width + column) * channels)
                for c in range(unsigned(channels)):
                    cell = x[image, row, column, c]
                    wins = is_first | (cell > peaks[c])
                    peaks[c], places[c] = cell if wins else peaks[c], place if wins else places[c]
                is_first = False
        for c in range(unsigned(channels)):
            flat[places[c] + c] += dy[image, i, j, c]
