"""Non-max suppression."""

import numpy as np

from kernelry_cpu.impl.backend import Array, implements, widened


@implements("NonMaxSuppression", replaceable=True)
def suppress(
    boxes: Array,
    scores: Array,
    iou_threshold: Array,
    limit: int,
    inclusive: bool,
    sigma: float,
    score_threshold: Array | None = None,
) -> tuple[Array, Array, Array]:
    def counts(score: Array) -> Array:
        return ~np.isnan(score) if score_threshold is None else score > score_threshold

    selected, kept_scores = padded_results(scores, limit)
    is_too_much, count = np.greater_equal if inclusive else np.greater, 0
    for image, label in np.ndindex(scores.shape[:2] if limit else (0, 0)):
        left = np.flatnonzero(counts(scores[image, label]))
        score, corners = widened(scores[image, label, left]), widened(boxes[image, left]).T
        low, high = np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])
        table = np.array([*low, *high, np.prod(high - low, axis=0)])
        for _ in range(limit):
            if not left.size:
                break
            best = int(score.argmax())
            selected[count], kept_scores[count] = (image, label, left[best]), score[best]
            count += 1
            overlap = _overlaps(table, best)
            stays = ~is_too_much(overlap, iou_threshold)
            if sigma:
                score = score * np.exp(overlap * overlap * (-0.5 / sigma))
                stays &= counts(score)
            stays[best] = False
            left, score, table = left[stays], score[stays], table.compress(stays, axis=1)
    return selected, kept_scores, np.asarray(count, np.int64)


def padded_results(scores: Array, limit: int) -> tuple[Array, Array]:
    """Room for all that might be kept. Pages of zeros cost nothing until they are written."""
    room = scores.shape[0] * scores.shape[1] * limit
    return np.zeros((room, 3), np.int64), np.zeros(room, scores.dtype)


def _overlaps(table: Array, best: int) -> Array:
    """`table` has a column for each box: its lower corner, its upper corner and its area."""
    own = table[:, best, None]
    sides = np.maximum(np.minimum(table[2:4], own[2:4]) - np.maximum(table[:2], own[:2]), 0)
    shared = sides[0] * sides[1]
    union = table[4] + own[4] - shared
    return np.where(union > 0, shared / union, 0)
