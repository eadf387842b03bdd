"""Ensembles of decision trees, walked with no branch that depends on the data.

    for each tile of some rows by some trees:
        walking = every (row, tree) of the tile
        while walking:
            move each one node on, and keep those that are not at a leaf
        combine the leaves, tree after tree

One walk at a time would wait for each node to load, and guess half of its turns wrongly. The
walks of a tile do not depend on each other, so the processor overlaps them. With many rows a tile
has few trees, whose nodes then stay in cache; with one row it has all of them.
"""

from typing import Any

import numpy as np

from kernelry_cpu.impl.backend import Array
from kernelry_cpu.impl.trees import COMBINERS, astray
from kernelry_cpu.irregular.compiling import compiled, dense, takes_over, unsigned

_SUM, _MIN, _MAX = range(3)
_CODES = {name: code for code, name in enumerate(COMBINERS)}
# Walks in a tile, whose state stays in the first cache.
_WALKS = 1024
# Elements of x that all trees see before the next rows get their turn.
_BLOCK = 1 << 16


@compiled
def _walk(
    x: Array, features: int, nodes: Array, thresholds: Array, state: Array, count: Any, depth: int
) -> bool:
    """Flat arrays. `state` has four rows: for each walk its node, the start of its row in `x` and
    its number, and then by that number where it has got to."""
    at, starts, numbers, reached = state[0], state[1], state[2], state[3]
    inner, one = unsigned(len(thresholds)), unsigned(1)
    walking = unsigned(count)
    for _ in range(depth):
        kept = unsigned(0)
        for i in range(walking):
            node, start, number = unsigned(at[i]), starts[i], numbers[i]
            record = node * unsigned(5)
            feature = unsigned(np.uint32(nodes[record]))
            if feature >= unsigned(features):
                return False
            value, threshold = x[start + feature], thresholds[node]
            column = one + unsigned(value <= threshold) + unsigned(2) * unsigned(value >= threshold)
            successor = np.uint32(nodes[record + column])
            reached[number] = successor
            at[kept], starts[kept], numbers[kept] = successor, start, number
            kept += unsigned(successor < inner)
        walking = kept
        if not walking:
            break
    return True


@compiled
def _combine(y: Array, votes: Array, at: Any, vote: Any, code: int) -> None:
    old, new = y[at], votes[vote]
    if code == _SUM:
        y[at] = old + new
    else:
        y[at] = np.minimum(old, new) if code == _MIN else np.maximum(old, new)


@compiled
def _ensemble(
    x: Array,
    nodes: Array,
    thresholds: Array,
    leaves: Array,
    roots: Array,
    y: Array,
    depth: int,
    code: int,
) -> bool:
    (rows, features), (groups, trees), width = x.shape, roots.shape, leaves.shape[1]
    flat_x, flat_nodes, flat_y, votes = x.ravel(), nodes.ravel(), y.ravel(), leaves.ravel()
    inner, columns = unsigned(len(nodes)), groups * width
    state = np.empty((4, _WALKS), np.uint32)
    at, starts, numbers, reached = state[0], state[1], state[2], state[3]
    flat_y[:] = 0 if code == _SUM else np.inf if code == _MIN else -np.inf
    height = max(1, min(rows, _WALKS, _BLOCK // max(1, features)))
    for top in range(0, rows, height):
        tall = min(height, rows - top)
        for group in range(groups):
            for left in range(0, trees, _WALKS // tall):
                tile = roots[group, left : left + _WALKS // tall]
                count, number = unsigned(0), unsigned(0)
                for root in tile:
                    for row in range(tall):
                        at[count], starts[count], numbers[count] = root, row * features, number
                        reached[number] = root
                        count += unsigned(np.uint32(root) < inner)
                        number += unsigned(1)
                block = flat_x[top * features :]
                if not _walk(block, features, flat_nodes, thresholds, state, count, depth):
                    return False
                number = unsigned(0)
                for _ in range(len(tile)):
                    for row in range(top, top + tall):
                        leaf = unsigned(reached[number]) - inner
                        number += unsigned(1)
                        if leaf >= unsigned(len(leaves)):
                            return False
                        place = unsigned(row * columns + group * width)
                        for k in range(unsigned(width)):
                            _combine(flat_y, votes, place + k, leaf * unsigned(width) + k, code)
    return True


@takes_over("TreeEnsemble", worth=lambda call: True)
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
    x, nodes, thresholds, leaves, roots = map(dense, (x, nodes, thresholds, leaves, roots))
    if not _ensemble(x, nodes, thresholds, leaves, roots, y, depth, _CODES[combine]):
        raise astray(x, nodes, leaves, depth)
    if base is not None:
        y += base
    return y
