"""Ensembles of decision trees.

    nodes = [[2, 1, 1, 2, 1]]    node 0 reads x[2], and goes to 2 if that is above its threshold,
    thresholds = [0.5]           but to 1 if it is NaN, below or equal
    leaves = [[10], [20]]        leaves are numbered on from the nodes, so these are 1 and 2
    roots = [[0]]                one group of one tree

With a successor for each outcome of a comparison, one kind of node serves for <, <=, == and the
rest, and for every way to treat missing values. A group is the trees that vote on the same
columns: a random forest is one group with wide leaves, and boosting has a group for each class.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, ShapeError
from kernelry.engine.registry.names import NewName
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops import arguments, reduction
from kernelry.ops.creation import arange, astype
from kernelry.ops.elementwise import minimum, where
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import broadcast_to, reshape
from kernelry.ops.promotion import shared_dtype
from kernelry.ops.sample_data import Rng, values

TREE_ENSEMBLE = NewName("TreeEnsemble")
# The columns of `nodes`. A successor's is 1 + (x <= threshold) + 2 * (x >= threshold).
FEATURE, UNORDERED, BELOW, ABOVE, EQUAL = range(5)
_COMBINERS = {"sum": reduction.sum, "min": reduction.min, "max": reduction.max}
_RANKS = {"x": 2, "nodes": 2, "thresholds": 1, "leaves": 2, "roots": 2, "base": 1}


def _infer(inputs: Inputs, attrs: Attrs) -> Spec:
    shapes = {name: given.shape for name, given in inputs.items()}
    for name in ("nodes", "roots"):
        dtypes.require_dtype(f"{TREE_ENSEMBLE} ({name})", inputs[name].dtype, (dtypes.int32,))
    floats = {name: given for name, given in inputs.items() if name not in ("nodes", "roots")}
    dtype = shared_dtype(TREE_ENSEMBLE, floats, (dtypes.float32, dtypes.float64))
    arguments.one_of(TREE_ENSEMBLE, "combine", attrs["combine"], _COMBINERS)
    fits = all(len(shape) == _RANKS[name] for name, shape in shapes.items())
    columns = shapes["roots"][0] * shapes["leaves"][1] if fits else 0
    fits = fits and shapes["nodes"] == (*shapes["thresholds"], 5) and shapes["roots"][1] > 0
    if not fits or shapes.get("base", (columns,)) != (columns,):
        raise ShapeError(
            f"{TREE_ENSEMBLE}: got {', '.join(f'{name} {s}' for name, s in shapes.items())}. It "
            "takes x [rows, features], nodes [n, 5], thresholds [n], leaves [m, width], roots "
            "[groups, trees] with a tree or more, and base [groups * width]."
        )
    depth, count = attrs["depth"], shapes["nodes"][0]
    if type(depth) is not int or not 0 <= depth <= count:
        raise ArgumentError(
            f"{TREE_ENSEMBLE}: depth is {depth!r}. Pass the number of nodes on the longest path, "
            f"from 0 to {count}."
        )
    return Spec((shapes["x"][0], columns), dtype)


def _level_by_level(inputs: Inputs, attrs: Attrs) -> Tensor:
    x, nodes, leaves, roots = (inputs[name] for name in ("x", "nodes", "leaves", "roots"))
    rows, count = x.shape[0], nodes.shape[0]
    starts = reshape(arange(rows) * x.shape[1], (rows, 1, 1))
    at = broadcast_to(astype(roots, dtypes.int64), (rows, *roots.shape))
    for _ in range(attrs["depth"]):
        node = minimum(at, count - 1)
        value = take(x, starts + take(nodes, node * 5 + FEATURE))
        threshold = take(inputs["thresholds"], node)
        column = UNORDERED + where(value <= threshold, 1, 0) + where(value >= threshold, 2, 0)
        at = where(at < count, take(nodes, node * 5 + column), at)
    combined = _COMBINERS[attrs["combine"]](take(leaves, at - count, axis=0), axis=2)
    y = reshape(combined, (rows, roots.shape[0] * leaves.shape[1]))
    return y + inputs["base"] if "base" in inputs else y


def _sample(rng: Rng, rows: int, roots: tuple[int, int], width: int, depth: int) -> dict[str, Any]:
    """Levels of seven nodes. Each leads to later ones or to leaves, so paths differ in length."""
    count, features, leaves = 7 * depth, 5, 11
    following = (np.arange(count)[:, None] // 7 + 1) * 7
    nodes = rng.integers(following, np.minimum(following + 12, count + leaves), (count, 5))
    nodes[:, FEATURE] = rng.integers(0, features, count)
    special = np.array([-1, -0.0, 0, 0.5, 2, -np.inf, np.inf, np.nan], np.float32)
    return {
        "x": rng.choice(special, (rows, features)),
        "nodes": nodes.astype(np.int32),
        "thresholds": rng.choice(special[:-1], count),
        "leaves": values(rng, (leaves, width)),
        "roots": rng.integers(0, 9, roots).astype(np.int32),
    }


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for combine in _COMBINERS:
        yield _sample(rng, 9, (2, 5), 3, 3), {"depth": 3, "combine": combine}
    for rows, roots, width, depth in ((1, (1, 40), 1, 4), (150, (3, 7), 1, 2), (3, (1, 2), 2, 0)):
        base = values(rng, (roots[0] * width,))
        yield _sample(rng, rows, roots, width, depth) | {"base": base}, {"depth": depth}
    yield _sample(rng, 0, (1, 2), 1, 1), {"depth": 1}


register_op(
    TREE_ENSEMBLE,
    ("x", "nodes", "thresholds", "leaves", "roots", "base?"),
    {"depth": 0, "combine": "sum"},
    infer=_infer,
    decompositions=[Decomposition(_level_by_level, needs=("GatherV2", "Select"))],
    samples=_samples,
    doc="For each row of x and of roots, the leaves that those trees lead to, combined in order by "
    "sum, min or max, plus base. A row of nodes is a feature, then where to go if that is NaN, "
    "below, above or equal to the threshold. Leaves are numbered on from the nodes, and no path "
    "has more than depth nodes.",
    weights=("nodes", "thresholds", "leaves", "roots"),
)
