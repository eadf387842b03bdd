"""Resampling along one axis, which every format's image resizing comes down to.

Tables are asked for as functions of the old and the new length, since those may still be free.
"""

import operator
from collections.abc import Callable
from functools import lru_cache, partial, reduce

from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import Array, int64
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.tables import table
from kernelry.engine.data.tensor import Tensor
from kernelry.formats.limits import count_steps
from kernelry.ops.indexing import take
from kernelry.ops.resampling import resample

# Antialiasing takes more, by the scale. In parts, a few kernels serve every scale.
_MOST_TAPS = 4


def pick_along(x: Tensor, axis: int, count: Length, sources: Callable[[int, int], Array]) -> Tensor:
    """Output j along `axis` is entry `sources(length, count)[j]` of `x`."""
    return take(x, table(sources, (x.shape[axis], count), Spec((count,), int64)), axis=axis)


def blend_along(
    x: Tensor,
    axis: int,
    count: Length,
    taps: int,
    tables: Callable[[int, int], tuple[Array, Array]],
) -> Tensor:
    """Output j along `axis` is the sum over taps t of `weights[t, j] * x[indices[t, j]]`.

    `tables(length, count)` gives the indices and the weights. `x` must be a float.
    """
    count_steps(taps // _MOST_TAPS)
    tables, lengths = lru_cache(maxsize=1)(tables), (x.shape[axis], count)

    def part(which: int, first: int, length: int, count: int) -> Array:
        return tables(length, count)[which][first : first + _MOST_TAPS]

    def term(first: int) -> Tensor:
        shape = (min(taps - first, _MOST_TAPS), count)
        indices = table(partial(part, 0, first), lengths, Spec(shape, int64))
        weights = table(partial(part, 1, first), lengths, Spec(shape, x.dtype))
        return resample(x, indices, weights, axis)

    total: Tensor = reduce(operator.add, map(term, range(0, taps, _MOST_TAPS)))
    return total
