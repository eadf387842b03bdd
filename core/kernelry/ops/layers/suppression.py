"""Non-max suppression: of boxes that overlap, the one with the best score is kept.

For each image and each class:

    left = the boxes whose score is above score_threshold
    while left and len(kept) < limit:
        best = the first of those left with the highest score; it moves to kept
        drop from left each box whose overlap with best is above iou_threshold

Overlap is the area of the intersection over that of the union, or 0 where that is NaN. How many
are kept depends on the data, so the results have room for `limit` of each class, and a count.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import FLOATING, int64
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tables import listed
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, ShapeError
from kernelry.engine.execution.dispatch import as_tuple, dispatch
from kernelry.engine.registry.names import NewName
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops import reduction
from kernelry.ops.arguments import (
    integers,
    require_bool,
    require_canonical,
    require_float,
    shape_from_data,
)
from kernelry.ops.arrangement import stack
from kernelry.ops.creation import arange, numbered, zeros
from kernelry.ops.elementwise import exp, maximum, minimum, where
from kernelry.ops.indexing import Pick, sliced, take
from kernelry.ops.manipulation import reshape
from kernelry.ops.promotion import cast, shared_dtype
from kernelry.ops.reduction import widened
from kernelry.ops.sample_data import Rng, extremes, values
from kernelry.ops.sorting import argsort

SUPPRESSION = NewName("NonMaxSuppression")


def suppress(
    boxes: Tensor,
    scores: Tensor,
    limit: Length,
    iou_threshold: Tensor,
    score_threshold: Tensor | None,
    *,
    inclusive: bool = False,
    sigma: float = 0.0,
) -> tuple[Tensor, ...]:
    """The kernel's results, for any `limit`, and thresholds of one element in any shape."""
    inputs = {"boxes": boxes, "scores": scores}
    for name, x in (("iou_threshold", iou_threshold), ("score_threshold", score_threshold)):
        if x is not None:
            inputs[name] = cast(reshape(x, ()), scores.dtype)
    limit = max(0, min((limit, *scores.shape[-1:])))
    attrs = {"limit": limit, "inclusive": inclusive, "sigma": sigma}
    return as_tuple(dispatch(SUPPRESSION, inputs, attrs))


def unpadded(result: Tensor, count: Tensor) -> Tensor:
    with shape_from_data(SUPPRESSION):
        (length,) = listed(count)
    return sliced(result, [Pick(0, n) for n in (length, *result.shape[1:])])


def _infer(inputs: Inputs, attrs: Attrs) -> list[Spec]:
    boxes, scores, limit = inputs["boxes"].shape, inputs["scores"].shape, attrs["limit"]
    dtype = shared_dtype(SUPPRESSION, inputs, FLOATING)
    if len(scores) != 3 or boxes != (scores[0], scores[2], 4):
        raise ShapeError(
            f"{SUPPRESSION}: boxes {boxes} do not fit scores {scores}. "
            "Pass [images, boxes, 4] and [images, classes, boxes]."
        )
    for name in ("iou_threshold", "score_threshold"):
        if name in inputs and inputs[name].ndim:
            raise ShapeError(
                f"{SUPPRESSION}: {name} has shape {inputs[name].shape}. Pass a 0-d one."
            )
    require_canonical(SUPPRESSION, "limit", limit, sum(integers(SUPPRESSION, "limit", limit)))
    if not 0 <= limit <= scores[2]:
        raise ArgumentError(
            f"{SUPPRESSION}: limit is {limit!r}. Use an int from 0 to the {scores[2]} boxes."
        )
    require_bool(SUPPRESSION, "inclusive", attrs["inclusive"])
    require_float(SUPPRESSION, "sigma", attrs["sigma"])
    if not attrs["sigma"] >= 0:
        raise ArgumentError(f"{SUPPRESSION}: sigma is {attrs['sigma']}. Use 0 or more.")
    room = scores[0] * scores[1] * limit
    return [Spec((room, 3), int64), Spec((room,), dtype), Spec((), int64)]


def _by_turns(inputs: Inputs, attrs: Attrs) -> tuple[Tensor, ...]:
    """Takes all `limit` turns, each for every image and class at once."""
    boxes, scores, dtype = (
        widened(inputs["boxes"]),
        widened(inputs["scores"]),
        inputs["scores"].dtype,
    )
    (images, classes, length), sigma = scores.shape, attrs["sigma"]
    if not images * classes * attrs["limit"]:
        return zeros((0, 3), dtype=int64), zeros(0, dtype=dtype), zeros((), dtype=int64)

    def counts(score: Tensor) -> Any:
        least = inputs.get("score_threshold")
        return score >= -math.inf if least is None else score > least

    rows, most = reshape(boxes, (-1, 4)), inputs["iou_threshold"]
    first_box, first_score = (
        numbered((images, 1, 1)) * length,
        numbered((images, classes, 1)) * length,
    )
    left, turns = counts(scores), []
    for _ in range(attrs["limit"]):
        top = reduction.max(where(left, scores, -math.inf), axis=2, keepdims=True)
        best = reduction.argmax(left & (scores == top), axis=2, keepdims=True)
        found = reduction.any(left, axis=2, keepdims=True)
        turns.append((found, best, take(scores, first_score + best)))
        overlap = _overlap(take(rows, first_box + best, axis=0), boxes[:, None])
        left &= (arange(length) != best) & ~(
            overlap >= most if attrs["inclusive"] else overlap > most
        )
        if sigma:
            scores = scores * exp(overlap * overlap * (-0.5 / sigma))
            left &= counts(scores)
    found, best, score = (reshape(stack(each, axis=2), -1) for each in zip(*turns, strict=True))
    order = argsort(~found)
    line, is_kept = order // attrs["limit"], take(found, order)
    selected = stack([line // classes, line % classes, take(best, order)], axis=1)
    return (
        where(is_kept[:, None], selected, 0),
        cast(where(is_kept, take(score, order), 0), dtype),
        reduction.sum(cast(found, int64)),
    )


def _overlap(a: Tensor, b: Tensor) -> Tensor:
    def area(sides: Tensor) -> Any:
        return sides[..., 0] * sides[..., 1]

    low_a, high_a, low_b, high_b = (
        f(x[..., :2], x[..., 2:]) for x in (a, b) for f in (minimum, maximum)
    )
    shared = area(maximum(minimum(high_a, high_b) - maximum(low_a, low_b), 0))
    union = area(high_a - low_a) + area(high_b - low_b) - shared
    is_defined = union > 0
    return where(is_defined, shared, 0) / where(is_defined, union, 1)


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    def call(
        images: int, classes: int, length: int, dtype: Any = np.float32, **more: Any
    ) -> Inputs:
        # Whole corners keep every overlap clear of the threshold, at any precision.
        boxes = rng.integers(-4, 5, (images, length, 4)).astype(dtype)
        scores = values(rng, (images, classes, length), dtype)
        return {
            "boxes": boxes,
            "scores": scores,
            "iou_threshold": np.asarray(0.2532, dtype),
            **more,
        }

    above = np.asarray(0.5, np.float32)
    yield call(1, 1, 7), {"limit": 7}
    yield call(2, 3, 41, score_threshold=above), {"limit": 9}
    yield call(1, 2, 521, score_threshold=above * 8), {"limit": 5}
    yield call(1, 2, 19, iou_threshold=above / 2), {"limit": 6, "inclusive": True}
    yield call(1, 2, 11, score_threshold=above), {"limit": 4, "sigma": 0.5}
    yield call(1, 4, 6, scores=extremes(rng, (1, 4, 6))), {"limit": 6}
    yield call(1, 1, 9, np.float64), {"limit": 3}
    for images, length, limit in ((0, 3, 2), (1, 0, 0), (1, 3, 0)):
        yield call(images, 2, length), {"limit": limit}


register_op(
    SUPPRESSION,
    ("boxes", "scores", "iou_threshold", "score_threshold?"),
    {"limit": 0, "inclusive": False, "sigma": 0.0},
    infer=_infer,
    decompositions=[Decomposition(_by_turns, last_resort=True)],
    samples=_samples,
    doc="For boxes [images, n, 4] of two opposite corners and scores [images, classes, n]: a row "
    "(image, class, box) for each box kept, best first and at most limit of a class; their scores; "
    "their count. Zeros pad the first two to images * classes * limit. A kept box drops those "
    "whose intersection over union is above iou_threshold (or equal, if inclusive); with sigma, "
    "it multiplies the others' scores by exp(-iou**2 / (2 * sigma)). A score that is NaN, or not "
    "above score_threshold, is dropped.",
)
