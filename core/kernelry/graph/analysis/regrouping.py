"""Exchanging a transpose with the reshape that follows it."""

from typing import NamedTuple

from kernelry.engine.data.spec import Shape
from kernelry.graph.analysis.axes import Axes, AxisMap


class Regrouping(NamedTuple):
    """Transpose by `gather`, reshape to `shape`, and transpose by `perm`."""

    gather: Axes
    shape: Shape
    perm: Axes


def regrouping(perm: Axes, reshape: AxisMap) -> Regrouping:
    """What equals a transpose by `perm` and then `reshape`, and transposes as late as it can.

    `gather` only brings together the axes that the reshape merges, so it often moves nothing.
    """
    groups = sorted(reshape.groups, key=lambda group: min(perm[axis] for axis in group[0]))
    gather = _after_the_rest([perm[axis] for of, _ in groups for axis in of], len(perm))
    order = _after_the_rest([axis for _, to in groups for axis in to], len(reshape.target))
    shape = tuple(reshape.target[axis] for axis in order)
    return Regrouping(gather, shape, tuple(map(order.index, range(len(order)))))


def _after_the_rest(axes: list[int], rank: int) -> Axes:
    """The rest have length 1. Going first, they leave the channels last."""
    return (*(axis for axis in range(rank) if axis not in axes), *axes)
