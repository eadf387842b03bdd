"""Ops that rank and search. The shapes of most depend on their inputs' values."""

import math

from kernelry.engine.data import dtypes
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.tfjs.importers.operands import ints, matched, number
from kernelry.formats.tfjs.registry import imports
from kernelry.ops.arrangement import stack
from kernelry.ops.creation import asarray, zeros
from kernelry.ops.indexing import take
from kernelry.ops.layers import suppression
from kernelry.ops.layers.top_k import ranked
from kernelry.ops.manipulation import reshape
from kernelry.ops.promotion import cast
from kernelry.ops.sets import isin, unique_all
from kernelry.ops.sorting import argsort, nonzero, searchsorted


@imports("TopKV2", max_outputs=2)
def top_k(x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    (count,), length = ints(k), x.shape[-1]
    if not 0 <= count <= length:
        raise ModelError(f"k is {count}, but the last axis of {x.shape} has {length} entries.")
    return ranked(x, count, -1, largest=True)


def _import_bound(op: str, side: str) -> None:
    @imports(op)
    def bound(sequence: Tensor, values: Tensor) -> Tensor:
        if not values.size or not sequence.shape[-1]:
            return zeros(values.shape, dtype=dtypes.int32)
        rows, queries = (reshape(x, (-1, x.shape[-1])) for x in matched(sequence, values))
        found = [searchsorted(*pair, side=side) for pair in zip(rows, queries, strict=True)]
        return reshape(stack(found), values.shape)


_import_bound("LowerBound", "left")
_import_bound("UpperBound", "right")
imports("Where")(lambda condition: stack(nonzero(condition), axis=1))


@imports("Unique", max_outputs=2)
def unique(x: Tensor) -> tuple[Tensor, Tensor]:
    """In the order of first occurrence."""
    found = unique_all(x)
    order = argsort(found.indices)
    return take(found.values, order), take(argsort(order), found.inverse_indices)


@imports("ListDiff", max_outputs=2)
def difference(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    (indices,) = nonzero(isin(x, y, invert=True))
    return take(x, indices), indices


def _survivors(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    most_overlap: Tensor,
    least_score: Tensor | None = None,
    sigma: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Their indices and their scores, both padded, and their count."""
    if boxes.shape != (*scores.shape, 4) or scores.ndim != 1:
        raise ModelError(f"boxes {boxes.shape} and scores {scores.shape} must be [n, 4] and [n].")
    (most,) = ints(limit)
    # In float64 like TF.js, where an overlap of 3 / 10 is under the float32 threshold 0.3.
    selected, kept_scores, count = suppression.suppress(
        cast(boxes, dtypes.float64)[None],
        cast(scores, dtypes.float64)[None, None],
        most,
        most_overlap,
        asarray(-math.inf) if least_score is None else least_score,
        inclusive=True,
        sigma=0.0 if sigma is None else max(0.0, float(number(sigma))),
    )
    return selected[:, 2], kept_scores, count


@imports("NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4", max_outputs=2)
def suppress(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    most_overlap: Tensor,
    least_score: Tensor | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> tuple[Tensor, Tensor]:
    kept, _, count = _survivors(boxes, scores, limit, most_overlap, least_score)
    return kept if pad_to_max_output_size else suppression.unpadded(kept, count), count


@imports("NonMaxSuppressionV5", max_outputs=2, only={"pad_to_max_output_size": (False,)})
def suppress_softly(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    *bounds: Tensor,
    pad_to_max_output_size: bool = False,
) -> tuple[Tensor, Tensor]:
    kept, damped, count = _survivors(boxes, scores, limit, *bounds)
    return suppression.unpadded(kept, count), suppression.unpadded(damped, count)
