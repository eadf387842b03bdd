"""Writing new keys or values into a cache.

cache  a b c d      update  x y      start 1     gives  a x y d,  or with length=5  a x y 0 0
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelry.engine.data.dims import Dim, Length
from kernelry.engine.data.dtypes import ALL, INTEGER, int64, require_dtype
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, IndexingError, ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.names import NewName
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops.arguments import normalize_axis, require_bool, require_canonical
from kernelry.ops.arrangement import moveaxis
from kernelry.ops.creation import numbered, zeros
from kernelry.ops.elementwise import maximum, minimum, where
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import along, concat, operand_as, pad_along
from kernelry.ops.promotion import cast, shared_dtype
from kernelry.ops.sample_data import Rng, values

UPDATE_CACHE = NewName("UpdateCache")
_DEFAULTS: Attrs = {"axis": 0, "start": 0, "length": -1, "donated": False}


def update_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, **attrs: Any
) -> Tensor:
    inputs = {"cache": cache, "update": update} | ({} if starts is None else {"starts": starts})
    return dispatch(UPDATE_CACHE, inputs, {**_DEFAULTS, **attrs})


def with_length(shape: Shape, axis: int, length: Length) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    cache, update, axis, start = inputs["cache"], inputs["update"], attrs["axis"], attrs["start"]
    count, keeps_rest = update.shape[axis], attrs["length"] < 0
    length = cache.shape[axis] if keeps_rest else attrs["length"]
    if (missing := length - cache.shape[axis]) > 0:
        cache = pad_along(cache, axis, 0, missing)
    elif missing:
        cache = along(cache, axis, slice(length))
    if "starts" not in inputs:
        rest = along(cache, axis, slice(start + count, None))
        rest = rest if keeps_rest else zeros(rest.shape, dtype=rest.dtype)
        return concat([along(cache, axis, slice(start)), update, rest], axis=axis)
    # Looked up, so that a start which is out of range is an error.
    firsts, batch = cast(inputs["starts"], int64) + start, cache.shape[0]
    firsts = take(numbered((length - count + 1,)), where(firsts < 0, firsts - length - 1, firsts))
    offsets = numbered((length,)) - operand_as(firsts, (batch, 1))
    if count > 1:
        rows = moveaxis(update, axis, 1)
        places = minimum(maximum(offsets, 0), count - 1) + numbered((batch, 1)) * count
        rows = take(operand_as(rows, (batch * count, *rows.shape[2:])), places, axis=0)
        update = moveaxis(rows, 1, axis)
    offsets = operand_as(offsets, with_length((batch, *[1] * (cache.ndim - 1)), axis, length))
    rest = cache if keeps_rest else zeros((), dtype=cache.dtype)
    return where(offsets < 0, cache, where(offsets < count, update, rest) if count else rest)


def _infer(inputs: Inputs, attrs: Attrs) -> Spec:
    op, cache, update = UPDATE_CACHE, inputs["cache"], inputs["update"]
    axis = normalize_axis(op, attrs["axis"], cache.ndim)
    start = attrs["start"]
    length = attrs["length"]
    require_canonical(op, "axis", attrs["axis"], axis)
    require_bool(op, "donated", attrs["donated"])
    if not {type(start), type(length)} <= {int, Dim} or length < -1:
        raise ArgumentError(
            f"{op}: start is {start!r} and length {length!r}. "
            "Use ints, or -1 for the cache's length."
        )
    if (
        update.ndim != cache.ndim
        or with_length(cache.shape, axis, update.shape[axis]) != update.shape
    ):
        raise ShapeError(
            f"{op}: update {update.shape} does not fit cache {cache.shape}. "
            f"They may differ along axis {axis} only."
        )
    length = cache.shape[axis] if length < 0 else length
    if not 0 <= start <= length - update.shape[axis]:
        raise IndexingError(
            f"{op}: {update.shape[axis]} entries from {start} on do not fit a length of {length}."
        )
    if (starts := inputs.get("starts")) is not None:
        require_dtype(f"{op}'s starts", starts.dtype, INTEGER)
        if starts.shape != cache.shape[:1] or not axis:
            raise ShapeError(
                f"{op}: starts is {starts.shape}. Give one for each of the first axis, "
                f"{cache.shape[0]}, and update along another."
            )
    return Spec(
        with_length(cache.shape, axis, length),
        shared_dtype(op, {"cache": cache, "update": update}, ALL),
    )


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for count in (0, 1, 3):
        inputs = {"cache": values(rng, (2, 3, 5, 18)), "update": values(rng, (2, 3, count, 18))}
        for length in (-1, 9):
            yield inputs, {"axis": 2, "start": 1, "length": length}
            yield inputs | {"starts": np.array([2, 0], np.int32)}, {"axis": 2, "length": length}
    yield (
        {"cache": values(rng, (7,), np.int32), "update": values(rng, (2,), np.int32)},
        {"length": 4},
    )


register_op(
    UPDATE_CACHE,
    ("cache", "update", "starts?"),
    _DEFAULTS,
    infer=_infer,
    decompositions=[Decomposition(_by_parts, needs=("Concat", "Select"))],
    samples=_samples,
    doc="cache with update in place of its entries along axis, from start on. starts [batch] moves "
    "each of the first axis further. With a length of 0 or more, the result has that many entries, "
    "and zeros after the update. If cache is donated, as by a session, a backend may write to it "
    "and return its handle.",
    layer=True,
)
