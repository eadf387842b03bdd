"""Scatter-add, whose updates cannot be added at once since an index may repeat.

x is taken as [outer, length, inner], and updates as [outer, count, inner]. The updates of each
entry are chained in their order, and summed in float64 before the one rounding.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.impl.movement import check_indices
from kernelry_cpu.irregular.compiling import compiled, dense, takes_over, unsigned

# NumPy takes about a millisecond for either.
_MIN_ENTRIES, _MIN_UPDATES = 1 << 20, 1 << 16
# With shorter rows, a sum for every entry costs less than following the chains.
_MIN_CHAINED_ROW = 8


def _is_worth_it(call: kr.Call) -> bool:
    """Along a vector, `np.add.at` has a fast loop of its own."""
    x, updates = call.inputs["x"], call.inputs["updates"]
    is_large = x.size >= _MIN_ENTRIES or updates.size >= _MIN_UPDATES
    return bool(call.attrs["add"] and x.ndim > 1 and is_large)


def _samples(rng: Any) -> Iterator[Any]:
    for width in (3, 67):
        count = _MIN_UPDATES // width + 1
        x, updates = (rng.standard_normal((n, width), np.float32) for n in (999, count))
        yield {"x": x, "indices": rng.integers(-999, 999, count), "updates": updates}, {"add": True}


@takes_over("Scatter", _is_worth_it, ["float32", "float64"], _samples)
def scatter_add(x: Array, indices: Array, updates: Array, axis: int, add: bool) -> Array:
    check_indices(indices, x.shape, axis, "Scatter")
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    is_chained = inner >= _MIN_CHAINED_ROW
    y = np.array(x, x.dtype if is_chained else np.float64, order="C")
    (_add_by_entry if is_chained else _add_by_update)(
        y.reshape(outer, x.shape[axis], inner),
        dense(indices, np.int64).reshape(indices.size),
        dense(updates).reshape(outer, indices.size, inner),
    )
    return y.astype(x.dtype, copy=False)


@compiled
def _entry(index: int, length: int) -> Any:
    return unsigned(index + length if index < 0 else index)


@compiled
def _add_by_update(y: Array, indices: Array, updates: Array) -> None:
    for block in range(unsigned(y.shape[0])):
        for i in range(unsigned(len(indices))):
            entry = _entry(indices[i], y.shape[1])
            for k in range(unsigned(y.shape[2])):
                y[block, entry, k] += updates[block, i, k]


@compiled
def _add_by_entry(y: Array, indices: Array, updates: Array) -> None:
    outer, length, inner = y.shape
    first, following = np.full(length, -1), np.empty(len(indices), np.int64)
    for i in range(len(indices) - 1, -1, -1):
        entry = _entry(indices[i], length)
        following[i], first[entry] = first[entry], i
    sums = np.empty(inner, np.float64)
    for block, entry in np.ndindex(outer, length):
        i = first[entry]
        if i >= 0:
            for k in range(unsigned(inner)):
                sums[k] = y[block, entry, k]
            while i >= 0:
                for k in range(unsigned(inner)):
                    sums[k] += updates[block, unsigned(i), k]
                i = following[i]
            for k in range(unsigned(inner)):
                y[block, entry, k] = sums[k]
