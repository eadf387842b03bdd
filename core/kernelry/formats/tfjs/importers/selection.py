"""Ops that rank and search. The shapes of most depend on their inputs' values."""

import math

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.tfjs.importers.operands import matched, number
from kernelry.formats.tfjs.registry import imports
from kernelry.ops.arrangement import stack
from kernelry.ops.creation import asarray, zeros
from kernelry.ops.indexing import take
from kernelry.ops.layers.top_k import ranked
from kernelry.ops.manipulation import reshape
from kernelry.ops.sets import isin, unique_all
from kernelry.ops.sorting import argsort, nonzero, searchsorted


@imports("TopKV2", max_outputs=2)
def top_k(x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    count, length = int(number(k)), x.shape[-1]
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
    boxes: Tensor, scores: Tensor, limit: Tensor, *bounds: Tensor
) -> tuple[list[int], list[float]]:
    """Each best box in turn removes those that overlap it too much. A sigma damps the rest."""
    most_overlap, least_score, sigma = [*map(number, bounds), *(-math.inf, 0.0)[len(bounds) - 1 :]]
    corners, left = boxes.numpy().astype(float), scores.numpy().astype(float)
    if corners.shape != (left.size, 4):
        raise ModelError(f"boxes {boxes.shape} and scores {scores.shape} must be [n, 4] and [n].")
    low, high = np.sort(corners.reshape(-1, 2, 2), axis=1).transpose(1, 0, 2)
    areas = np.prod(high - low, axis=1)
    alive, kept = np.flatnonzero(left > least_score), list[int]()
    while alive.size and len(kept) < number(limit):
        best = int(alive[left[alive].argmax()])
        kept.append(best)
        alive = alive[alive != best]
        sides = np.minimum(high[alive], high[best]) - np.maximum(low[alive], low[best])
        common = np.prod(np.maximum(sides, 0), axis=1)
        # A box with NaN for a corner, or with no finite area, overlaps nothing.
        overlap = np.nan_to_num(common / (areas[alive] + areas[best] - common))
        if sigma > 0:
            left[alive] *= np.exp(-0.5 * overlap**2 / sigma)
        alive = alive[(overlap < most_overlap) & (left[alive] > least_score)]
    return kept, left[kept].tolist()


@imports("NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4", max_outputs=2)
def suppress(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    *bounds: Tensor,
    pad_to_max_output_size: bool = False,
) -> tuple[Tensor, Tensor]:
    kept, _ = _survivors(boxes, scores, limit, *bounds)
    padding = min(int(number(limit)), len(boxes)) - len(kept) if pad_to_max_output_size else 0
    return asarray(kept + [0] * padding, dtypes.int32), asarray(len(kept), dtypes.int32)


@imports("NonMaxSuppressionV5", max_outputs=2, only={"pad_to_max_output_size": (False,)})
def suppress_softly(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    *bounds: Tensor,
    pad_to_max_output_size: bool = False,
) -> tuple[Tensor, Tensor]:
    kept, damped = _survivors(boxes, scores, limit, *bounds)
    return asarray(kept, dtypes.int32), asarray(damped, dtypes.float32)
