"""Sorting and searching."""

from typing import Any

import numpy as np

from kernelry_cpu.impl.backend import Array, implements

# To pick under one entry in this many, a partition beats a sort.
_FEW = 16


@implements("Sort")
def sort(x: Array, axis: int) -> Array:
    return np.sort(x, axis)


@implements("ArgSort")
def argsort(x: Array, axis: int) -> Array:
    return np.argsort(x, axis, kind="stable").astype(np.int64, copy=False)


@implements("TopK", replaceable=True)
def top_k(x: Array, k: int, largest: bool) -> tuple[Array, Array]:
    if x.size and 0 < k * _FEW < x.shape[-1]:
        indices = _leaders(x.reshape(-1, x.shape[-1]), k, largest).reshape(*x.shape[:-1], k)
    else:
        indices = np.array(_order(x, largest)[..., :k])
    return np.take_along_axis(x, indices, -1), indices.astype(np.int64, copy=False)


def _order(x: Array, falling: bool) -> Array:
    """Stable either way. Negating would misplace NaN, and the lowest integer."""
    if falling:
        from_end: Array = x.shape[-1] - 1 - _order(x[..., ::-1], False)
        return from_end[..., ::-1]
    return np.argsort(x, kind="stable")


def _leaders(rows: Array, k: int, largest: bool) -> Array:
    """Sorts only the entries that are not behind their row's k-th."""
    place = rows.shape[1] - k if largest else k - 1
    last = np.partition(rows, place)[:, place, None]
    at = np.flatnonzero(~(rows < last if largest else rows > last))
    row, column = np.divmod(at[_order(rows.reshape(-1)[at], largest)], rows.shape[1])
    counts = np.bincount(row)
    firsts = np.cumsum(counts) - counts
    leaders: Array = column[np.argsort(row, kind="stable")][firsts[:, None] + np.arange(k)]
    return leaders


@implements("SearchSorted")
def search_sorted(x: Array, queries: Array, side: Any) -> Array:
    return np.asarray(np.searchsorted(x, queries, side), np.int64)
