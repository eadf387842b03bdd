"""Trees as ONNX lists them, checked and laid out for the kernel `TreeEnsemble`.

A forest may have millions of nodes, so all is done on whole arrays. Nodes are numbered as the
kernel has them: first those that branch, then the leaves. Several may share a successor.
"""

from typing import NamedTuple

import numpy as np

from kernelry.engine.data.dtypes import Array, DType, float64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.formats.onnx.ml.attributes import as_rows, constant
from kernelry.ops.creation import astype
from kernelry.ops.layers.trees import ABOVE, BELOW, EQUAL, FEATURE, TREE_ENSEMBLE, UNORDERED

# Whether each test holds below, above and at its threshold, and for NaN. TreeEnsemble numbers
# them in this order.
TESTS = {
    "BRANCH_LEQ": (1, 0, 1, 0),
    "BRANCH_LT": (1, 0, 0, 0),
    "BRANCH_GTE": (0, 1, 1, 0),
    "BRANCH_GT": (0, 1, 0, 0),
    "BRANCH_EQ": (0, 0, 1, 0),
    "BRANCH_NEQ": (1, 1, 0, 1),
}
_COMBINERS = {"sum": (np.add, 0.0), "min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}
# A few bytes of a file can ask for a table of every leaf by every target.
_MAX_TABLE = 1 << 28


class Branches(NamedTuple):
    """The kernel's `nodes` and `thresholds`."""

    nodes: Array
    thresholds: Array

    @classmethod
    def of(
        cls, features: Array, tests: Array, limits: Array, true: Array, false: Array, missing: Array
    ) -> "Branches":
        """Where `missing` is set, NaN passes the test."""
        holds = np.array([*TESTS.values()], bool).T
        true, false = true.astype(np.int32), false.astype(np.int32)
        nodes = np.empty((len(tests), 5), np.int32)
        nodes[:, FEATURE] = features
        for column, passes in zip((BELOW, ABOVE, EQUAL), holds, strict=False):
            nodes[:, column] = np.where(passes[tests], true, false)
        nodes[:, UNORDERED] = np.where(holds[3][tests] | (missing != 0), true, false)
        # Against a threshold of NaN every number goes one way, which need not be that of NaN.
        odd = np.flatnonzero(np.isnan(limits))
        nodes[odd, BELOW:] = np.where(holds[3][tests[odd]], true[odd], false[odd])[:, None]
        return cls(nodes, np.where(np.isnan(limits), 0, limits))

    def for_inputs(self, dtype: DType) -> "Branches":
        """A threshold that `dtype` cannot hold is rounded, and then equals what it was beside."""
        with np.errstate(over="ignore"):
            rounded = self.thresholds.astype(dtype)
        nodes = self.nodes
        for column, moved in (
            (BELOW, rounded < self.thresholds),
            (ABOVE, rounded > self.thresholds),
        ):
            if moved.any():
                nodes = nodes.copy()
                nodes[moved, EQUAL] = nodes[moved, column]
        return Branches(nodes, rounded)


class Votes(NamedTuple):
    """Each adds a weight to a target, if its leaf is reached. Leaves count from 0 here."""

    leaves: Array
    targets: Array
    weights: Array


class Forest:
    def __init__(
        self,
        branches: Branches,
        roots: Array,
        leaves: int,
        votes: Votes,
        targets: int,
        combine: str,
    ) -> None:
        if not roots.size:
            raise ModelError("it has no trees.")
        self.trees, self._branches, self._combine = len(roots), branches, combine
        self._features = int(branches.nodes[:, FEATURE].max(initial=-1)) + 1
        self._depth, low, high = _survey(branches.nodes, leaves, votes, targets)
        low, high = low[roots], high[roots]
        # Boosting has trees for each target, and need not add zeros to all the others.
        is_grouped = targets > 1 and (low >= high).all() and targets <= self.trees
        groups, width = (targets, 1) if is_grouped else (1, targets)
        if max((leaves + 1) * width, groups * self.trees if is_grouped else 0) > _MAX_TABLE:
            raise ModelError(f"it has {leaves} leaves by {targets} targets, which is too many.")
        # One more leaf, without votes, fills the groups that have fewer trees.
        blank = len(branches.nodes) + leaves
        self._roots = constant(_grouped(roots, np.maximum(high, 0) * is_grouped, groups, blank))
        self._places = votes.leaves * width + (0 if is_grouped else votes.targets)
        self._weights, self._shape = votes.weights, (leaves + 1, width)
        self._tables: dict[DType, dict[str, Tensor]] = {}
        voted = np.zeros(self._shape, bool)
        voted.ravel()[self._places] = True
        is_full = voted[:-1].all() and (groups == 1 or np.isin(np.arange(groups), high).all())
        # None if every target gets a vote from every row.
        self._voted = None if is_full else constant(voted)

    def __call__(self, x: Tensor, base: Array | None = None) -> Tensor:
        """The combined votes, plus `base`: in float64 for such an `x`, and otherwise in float32."""
        inputs = self._inputs(x)
        if base is not None and base.any():
            inputs["base"] = constant(base.astype(inputs["x"].dtype))
        return dispatch(TREE_ENSEMBLE, inputs, {"depth": self._depth, "combine": self._combine})

    def has_votes(self, x: Tensor) -> Tensor | None:
        """For each row and target, whether any leaf votes for it. None if that is always so."""
        if self._voted is None:
            return None
        inputs = self._inputs(x)
        inputs["leaves"] = astype(self._voted, inputs["x"].dtype)
        return dispatch(TREE_ENSEMBLE, inputs, {"depth": self._depth, "combine": "max"}) > 0

    def _inputs(self, x: Tensor) -> dict[str, Tensor]:
        x = as_rows(x, dtype=float64) if x.dtype == float64 else as_rows(x)
        if x.shape[1] < self._features:
            raise ModelError(
                f"its trees read feature {self._features - 1}, but its input has shape {x.shape}."
            )
        if x.dtype not in self._tables:
            nodes, thresholds = self._branches.for_inputs(x.dtype)
            combiner, neutral = _COMBINERS[self._combine]
            leaves = np.full(self._shape, neutral, x.dtype)
            combiner.at(leaves.ravel(), self._places, self._weights.astype(x.dtype))
            tables = {"nodes": nodes, "thresholds": thresholds, "leaves": leaves}
            self._tables[x.dtype] = {name: constant(table) for name, table in tables.items()}
        return {"x": x, **self._tables[x.dtype], "roots": self._roots}


def _survey(nodes: Array, leaves: int, votes: Votes, targets: int) -> tuple[int, Array, Array]:
    """The longest path's length, and for every node the least and greatest target under it."""
    count = len(nodes)
    low, high = np.full(count + leaves, targets), np.full(count + leaves, -1)
    np.minimum.at(low, count + votes.leaves, votes.targets)
    np.maximum.at(high, count + votes.leaves, votes.targets)
    levels = _levels(nodes, count + leaves)
    for level in reversed(levels):
        successors = nodes[level, UNORDERED:].T
        low[level], high[level] = low[successors].min(axis=0), high[successors].max(axis=0)
    return len(levels), low, high


def _levels(nodes: Array, total: int) -> list[Array]:
    """The nodes, each in the level after the last that leads to it. A cycle's are left over."""
    count = len(nodes)
    waiting = np.bincount(nodes[:, UNORDERED:].ravel(), minlength=total)
    levels, level = [], np.flatnonzero(waiting[:count] == 0)
    while level.size:
        levels.append(level)
        successors = nodes[level, UNORDERED:].ravel()
        successors, times = np.unique(successors[successors < count], return_counts=True)
        waiting[successors] -= times
        level = successors[waiting[successors] == 0]
    if waiting[:count].any():
        raise ModelError("a path through its nodes is a cycle, and so never reaches a leaf.")
    return levels


def _grouped(roots: Array, group_of: Array, groups: int, blank: int) -> Array:
    """A row of roots for each group, in their own order."""
    sizes, order = np.bincount(group_of, minlength=groups), np.argsort(group_of, stable=True)
    table = np.full((groups, sizes.max()), blank, np.int32)
    table[np.arange(sizes.max()) < sizes[:, None]] = roots[order]
    return table
