"""Ensembles of decision trees."""

import numpy as np

import kernelry as kr
from kernelry_cpu.impl.backend import Array, implements

COMBINERS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# Walks that are taken side by side.
_AT_ONCE = 1 << 16


def astray(x: Array, nodes: Array, leaves: Array, depth: int) -> Exception:
    return kr.IndexingError(
        f"TreeEnsemble: a path does not reach a leaf within {depth} nodes. Keep features below "
        f"{x.shape[1]}, and roots and successors below {len(nodes) + len(leaves)}, none negative."
    )


@implements("TreeEnsemble", replaceable=True)
def tree_ensemble(
    x: Array,
    nodes: Array,
    thresholds: Array,
    leaves: Array,
    roots: Array,
    base: Array | None = None,
    *,
    depth: int,
    combine: str,
) -> Array:
    y = np.empty((len(x), len(roots) * leaves.shape[1]), x.dtype)
    step = max(1, _AT_ONCE // max(1, roots.size * leaves.shape[1]))
    for first in range(0, len(x) if y.size else 0, step):
        rows = x[first : first + step]
        reached = _walk(rows, nodes, thresholds, roots.ravel(), depth) - len(nodes)
        if reached.min() < 0 or reached.max() >= len(leaves):
            raise astray(x, nodes, leaves, depth)
        votes = leaves[reached.reshape(len(rows), *roots.shape)]
        # Unlike `reduce` this keeps the trees' order, whose rounding settles a close vote.
        totals = COMBINERS[combine].accumulate(votes, axis=2)[:, :, -1]
        y[first : first + step] = totals.reshape(len(rows), -1)
    return y if base is None else y + base


def _walk(x: Array, nodes: Array, thresholds: Array, roots: Array, depth: int) -> Array:
    """Where each row ends in each tree. A walk stops short at a feature that `x` lacks."""
    at = np.tile(roots.astype(np.int64), len(x))
    walking = np.arange(at.size)
    for _ in range(depth):
        walking = walking[at[walking].view(np.uint64) < len(nodes)]
        walking = walking[nodes[at[walking], 0].view(np.uint32) < x.shape[1]]
        if not walking.size:
            break
        node = at[walking]
        value, threshold = x[walking // len(roots), nodes[node, 0]], thresholds[node]
        at[walking] = nodes[node, 1 + (value <= threshold) + 2 * (value >= threshold)]
    return at
