"""Resampling along one axis, which every format's image resizing comes down to.

Tables are asked for as functions of the old and the new length, since those may still be free.
They are written in the Array API: NumPy computes them, except in an export, where nodes do.
"""

import operator
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import Array, int64
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.tables import table
from kernelry.engine.data.tensor import Tensor
from kernelry.formats.limits import count_steps
from kernelry.ops.creation import asarray
from kernelry.ops.indexing import take
from kernelry.ops.resampling import resample

# Antialiasing takes more, by the scale. In parts, a few kernels serve every scale.
_MOST_TAPS = 4


class Portable:
    """Makes a table by `function(xp, *lengths)`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *lengths: int) -> Array:
        return self._function(np, *lengths)  # type: ignore[no-any-return]

    def traced(self, *lengths: Length) -> Tensor:
        return self._function(asarray(0).__array_namespace__(), *lengths)  # type: ignore[no-any-return]


def within_axis(xp: Any, places: Any, length: Length) -> Any:
    return xp.minimum(xp.maximum(places, 0), xp.asarray(length - 1, dtype=places.dtype))


def pick_along(x: Tensor, axis: int, count: Length, sources: Callable[..., Any]) -> Tensor:
    """Output j along `axis` is entry `sources(xp, length, count)[j]` of `x`."""
    indices = table(Portable(sources), (x.shape[axis], count), Spec((count,), int64))
    return take(x, indices, axis=axis)


def blend_along(
    x: Tensor,
    axis: int,
    count: Length,
    taps: int,
    tables: Callable[..., tuple[Any, Any]],
) -> Tensor:
    """Output j along `axis` is the sum over taps t of `weights[t, j] * x[indices[t, j]]`.

    `tables(xp, length, count)` gives the indices and the weights. `x` must be a float.
    """
    count_steps(taps // _MOST_TAPS)
    kept, lengths = lru_cache(maxsize=1)(tables), (x.shape[axis], count)

    def part(which: int, first: int, xp: Any, *lengths: Length) -> Any:
        return (kept if xp is np else tables)(xp, *lengths)[which][first : first + _MOST_TAPS]

    def term(first: int) -> Tensor:
        shape = (min(taps - first, _MOST_TAPS), count)
        indices = table(Portable(partial(part, 0, first)), lengths, Spec(shape, int64))
        weights = table(Portable(partial(part, 1, first)), lengths, Spec(shape, x.dtype))
        return resample(x, indices, weights, axis)

    total: Tensor = reduce(operator.add, map(term, range(0, taps, _MOST_TAPS)))
    return total
