"""The distinct values of an array, in rising order. Each NaN is distinct."""

from typing import Any, NamedTuple

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.tensor import Tensor
from kernelry.ops.creation import full
from kernelry.ops.cumulative import cumulative_sum, diff
from kernelry.ops.indexing import scatter, take
from kernelry.ops.manipulation import (
    pad_along,
    reshape,
)
from kernelry.ops.promotion import promote
from kernelry.ops.sorting import argsort, searchsorted, sort, true_positions


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_values(x: Any, /) -> Tensor:
    """The distinct values of `x`."""
    return unique_counts(x).values


def unique_counts(x: Any, /) -> UniqueCounts:
    """The distinct values of `x`, and how often each occurs."""
    ordered = sort(as_tensor("unique", x).flatten())
    starts = true_positions("unique", _is_first(ordered))
    return UniqueCounts(take(ordered, starts), diff(starts, append=ordered.size))


def unique_inverse(x: Any, /) -> UniqueInverse:
    """The distinct values of `x`, and the indices into them that rebuild `x`."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_all(x: Any, /) -> UniqueAll:
    """The distinct values, their first places in the flattened `x`, the inverse and the counts."""
    x = as_tensor("unique", x)
    order = argsort(x.flatten())
    is_first = _is_first(take(x, order))
    starts = true_positions("unique", is_first)
    indices, inverse = take(order, starts), scatter(order, order, cumulative_sum(is_first) - 1)
    return UniqueAll(
        take(x, indices), indices, reshape(inverse, x.shape), diff(starts, append=x.size)
    )


def _is_first(ordered: Tensor) -> Tensor:
    return pad_along(ordered[1:] != ordered[:-1], 0, min(ordered.size, 1), 0, True)


def isin(x: Any, candidates: Any, /, *, invert: bool = False) -> Tensor:
    """Where the element of `x` equals one of `candidates`; where it equals none, if `invert`."""
    wanted, pool = promote("isin", x, candidates)
    if pool.size == 0:
        return full(wanted.shape, bool(invert))
    ordered = sort(pool.flatten())
    nearest = take(ordered, searchsorted(ordered[:-1], wanted))
    return nearest != wanted if invert else nearest == wanted
