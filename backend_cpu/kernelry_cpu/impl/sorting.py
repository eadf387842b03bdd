"""Sorting and searching."""

from typing import Any

import numpy as np

from kernelry_cpu.impl.backend import Array, implements


@implements("Sort")
def sort(x: Array, axis: int) -> Array:
    return np.sort(x, axis)


@implements("ArgSort")
def argsort(x: Array, axis: int) -> Array:
    return np.argsort(x, axis, kind="stable").astype(np.int64, copy=False)


@implements("SearchSorted")
def search_sorted(x: Array, queries: Array, side: Any) -> Array:
    return np.asarray(np.searchsorted(x, queries, side), np.int64)
