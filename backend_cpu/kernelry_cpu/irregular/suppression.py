"""Non-max suppression. For each image and class:

    find the boxes whose score counts                32 scores make a word of bits, most of them 0
    deal them into buckets of falling scores         three passes, with no branch on the data
    for each bucket, while there is room for more:
        make a heap of it                            of a few boxes, unless scores crowd together
        keep each in turn, unless it overlaps one already kept

A sort would spend most of its time on wrong guesses at branches, and on boxes never reached. The
kept boxes lie in five rows (two lower ends, two upper ends, the area), padded with empty boxes to
whole runs, so that vectors of them are compared at once.
"""

from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.impl.suppression import padded_results
from kernelry_cpu.irregular.compiling import compiled, dense, takes_over, unsigned

_RUN = 32
_BITS = np.uint32(1) << np.arange(_RUN, dtype=np.uint32)
# The number of a lone bit, by its remainder: no two powers of 2 under 2**36 agree modulo 37.
_NUMBER_OF_BIT = np.zeros(37, np.uint8)
_NUMBER_OF_BIT[_BITS % 37] = range(_RUN)
_MAX_BUCKETS = 2048
_MIN_SCORES = 1024


def _is_worth_it(call: kr.Call) -> bool:
    """With `sigma` each turn changes every score, which suits NumPy."""
    return call.inputs["scores"].size >= _MIN_SCORES and not call.attrs["sigma"]


@takes_over("NonMaxSuppression", _is_worth_it, dtypes=["float32", "float64"])
def suppress(
    boxes: Array,
    scores: Array,
    iou_threshold: Array,
    limit: int,
    inclusive: bool,
    sigma: float,
    score_threshold: Array | None = None,
) -> tuple[Array, Array, Array]:
    most: Any = np.nextafter(iou_threshold, -np.inf) if inclusive else iou_threshold[()]
    least = scores.dtype.type(-np.inf) if score_threshold is None else _above(score_threshold[()])
    selected, kept_scores = padded_results(scores, limit)
    count = _suppress(dense(boxes), dense(scores), most, least, limit, selected, kept_scores)
    return selected, kept_scores, np.asarray(count, np.int64)


def _above(x: Any) -> Any:
    """The next number. NaN follows infinity, since nothing is at least that."""
    return np.nextafter(x, np.inf if x < np.inf else np.nan)


@compiled
def _suppress(
    boxes: Array,
    scores: Array,
    most: float,
    least: float,
    limit: int,
    selected: Array,
    kept_scores: Array,
) -> int:
    images, classes, length = scores.shape
    found, order = np.empty(length, np.uint64), np.empty(length, np.uint64)
    ends, kept = np.empty(_MAX_BUCKETS, np.int64), np.empty((5, limit + _RUN), boxes.dtype)
    count = 0
    for image in range(images):
        corners = boxes[image]
        for label in range(classes):
            line = scores[image, label]
            buckets = _deal(line, found, _find_candidates(line, least, found), order, ends)
            taken = first = 0
            for bucket in range(buckets):
                size = ends[bucket] - first
                for root in range(size // 2 - 1, -1, -1):
                    _sink(line, order, first, size, root, root)
                while size and taken < limit:
                    box, size = order[first], size - 1
                    _sink(line, order, first, size, 0, size)
                    if _keep_if_apart(corners, box, kept, taken, most):
                        selected[count, 0], selected[count, 1] = image, label
                        selected[count, 2], kept_scores[count] = box, line[box]
                        taken, count = taken + 1, count + 1
                if taken == limit:
                    break
                first = ends[bucket]
    return count


@compiled
def _find_candidates(line: Array, least: float, found: Array) -> int:
    size = 0
    for start in range(0, len(line), _RUN):
        bits = np.uint32(0)
        for i in range(unsigned(min(_RUN, len(line) - start))):
            bits = np.uint32(
                bits | (_BITS[i] if line[unsigned(start) + i] >= least else np.uint32(0))
            )
        while bits:
            lowest = np.uint32(bits & -bits)
            found[unsigned(size)] = start + _NUMBER_OF_BIT[np.uint32(lowest % np.uint32(37))]
            size, bits = size + 1, np.uint32(bits ^ lowest)
    return size


@compiled
def _deal(line: Array, found: Array, size: int, order: Array, ends: Array) -> int:
    """Fills `order` with the buckets, and `ends` with where each ends. Gives their number."""
    low, high = np.inf, -np.inf
    for i in range(size):
        low, high = min(low, line[found[i]]), max(high, line[found[i]])
    buckets = min(size, len(ends))
    scale = buckets / (high - low)
    for bucket in range(buckets):
        ends[bucket] = 0
    for i in range(size):
        ends[_bucket((high - line[found[i]]) * scale, buckets)] += 1
    total = 0
    for bucket in range(buckets):
        ends[bucket], total = total, total + ends[bucket]
    for i in range(size):
        own = _bucket((high - line[found[i]]) * scale, buckets)
        order[unsigned(ends[own])] = found[i]
        ends[own] += 1
    return buckets


@compiled
def _bucket(place: float, buckets: int) -> Any:
    """NaN comes of a range that is empty or endless, and then all share the first bucket."""
    return unsigned(int(min(place if place > 0 else 0.0, buckets - 1.0)))


@compiled
def _sink(line: Array, order: Array, first: int, size: int, hole: int, source: int) -> None:
    """In the heap that starts at `first`, puts the box at `source` in `hole`, or below it."""
    box = order[unsigned(first + source)]
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        one, other = (
            order[unsigned(first + child)],
            order[unsigned(first + min(child + 1, size - 1))],
        )
        child += _is_before(line[other], other, line[one], one)
        better = order[unsigned(first + child)]
        if _is_before(line[box], box, line[better], better):
            break
        order[unsigned(first + hole)], hole = better, child
    order[unsigned(first + hole)] = box


@compiled
def _is_before(score: float, box: int, other_score: float, other_box: int) -> bool:
    return (score > other_score) | ((score == other_score) & (box < other_box))


@compiled
def _keep_if_apart(corners: Array, box: int, kept: Array, taken: int, most: float) -> bool:
    y, x, other_y, other_x = corners[box, 0], corners[box, 1], corners[box, 2], corners[box, 3]
    top, left, bottom, right = min(y, other_y), min(x, other_x), max(y, other_y), max(x, other_x)
    area, zero = abs(other_y - y) * abs(other_x - x), kept.dtype.type(0)
    start, is_covered = 0, False
    while start < taken and not is_covered:
        # Ever longer stretches: most boxes that are covered at all are covered early.
        stop = min(2 * start + _RUN, -(-taken // _RUN) * _RUN)
        for i in range(unsigned(start), unsigned(stop)):
            height = max(min(bottom, kept[2, i]) - max(top, kept[0, i]), zero)
            shared = height * max(min(right, kept[3, i]) - max(left, kept[1, i]), zero)
            union = area + kept[4, i] - shared
            is_covered |= (shared / union if union > 0 else zero) > most
        start = stop
    if not is_covered:
        for row, value in enumerate((top, left, bottom, right, area)):
            for column in range(taken, taken + (1 if taken % _RUN else _RUN)):
                kept[row, column] = value if column == taken else zero
    return not is_covered
