"""The two ways in which ONNX lists trees: by ids, and from opset 5 on by positions."""

from typing import Any, NamedTuple

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.errors import ModelError, choices
from kernelry.formats.onnx.ml.attributes import integers, reals, require_below, texts
from kernelry.formats.onnx.ml.forest import TESTS, Branches, Votes
from kernelry.ops.layers.trees import ABOVE, BELOW, EQUAL

# The mode after the tests is LEAF in the first form, and BRANCH_MEMBER in the second.
_OTHER, _EQUALS = len(TESTS), [*TESTS].index("BRANCH_EQ")
_MODES = {name.encode(): number for number, name in enumerate([*TESTS, "LEAF"])}
_MAX_ID = 2**31


class Trees(NamedTuple):
    branches: Branches
    roots: Array
    leaves: int
    votes: Votes


def either(name: str, listed: Any, tensor: Any, *lengths: int) -> Array:
    """An attribute that has a second form, for float64."""
    given = np.asarray(listed if tensor is None else tensor)
    return reals(name, given, *lengths, dtype=np.float64 if given.dtype == float else np.float32)


def by_ids(
    prefix: str,
    votes: tuple[Any, Any, Any, Array],
    targets: int,
    *,
    nodes_treeids: Any,
    nodes_nodeids: Any,
    nodes_featureids: Any,
    nodes_modes: Any,
    nodes_truenodeids: Any,
    nodes_falsenodeids: Any,
    nodes_values: Any = (),
    nodes_values_as_tensor: Any = None,
    nodes_missing_value_tracks_true: Any = (),
    nodes_hitrates: Any = (),
    nodes_hitrates_as_tensor: Any = None,
) -> Trees:
    """`votes` are the trees, nodes, targets and weights of the attributes with this `prefix`."""
    trees = integers("nodes_treeids", nodes_treeids)
    count = len(trees)
    modes = integers("nodes_modes", _modes(nodes_modes), count)
    inner, outer = np.flatnonzero(modes != _OTHER), np.flatnonzero(modes == _OTHER)
    numbers = np.empty(count, np.int32)
    numbers[inner], numbers[outer] = np.arange(len(inner)), np.arange(len(inner), count)
    directory = _Directory(trees, integers("nodes_nodeids", nodes_nodeids, count))

    def successors(name: str, given: Any) -> Array:
        return numbers[directory.find(name, trees[inner], integers(name, given, count)[inner])]

    missing = integers("nodes_missing_value_tracks_true", nodes_missing_value_tracks_true, 0, count)
    features = integers("nodes_featureids", nodes_featureids, count)[inner]
    branches = Branches.of(
        require_below("nodes_featureids", features, _MAX_ID),
        modes[inner],
        either("nodes_values", nodes_values, nodes_values_as_tensor, count)[inner],
        successors("nodes_truenodeids", nodes_truenodeids),
        successors("nodes_falsenodeids", nodes_falsenodeids),
        missing[inner] if missing.size else np.zeros(1),
    )
    names, weights = [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids")], votes[3]
    tree, node, target = (integers(*pair, len(weights)) for pair in zip(names, votes, strict=False))
    leaf = numbers[directory.find(names[1], tree, node)].astype(np.int64) - len(inner)
    require_below(names[2], target, targets)
    # Old converters gave weights to inner nodes too.
    kept: Any = slice(None) if leaf.min(initial=0) >= 0 else leaf >= 0
    if targets == 1 and np.bincount(leaf[kept]).max(initial=0) > 1:
        # skl2onnx's decision_leaf repeats its votes, and ONNX Runtime counts a leaf's first alone.
        leaves, firsts = np.unique(leaf, return_index=True)
        kept = firsts[leaves >= 0]
    cast = Votes(leaf[kept], target[kept], weights[kept])
    return Trees(branches, numbers[directory.roots], len(outer), cast)


def _modes(given: Any) -> Array:
    try:
        return np.frombuffer(bytes(map(_MODES.__getitem__, texts("nodes_modes", given))), np.uint8)
    except KeyError as error:
        mode = error.args[0].decode(errors="replace")
        raise ModelError(f"nodes_modes holds {mode!r}. {choices(mode, [*TESTS, 'LEAF'])}") from None


class _Directory:
    """Finds nodes by their tree's id and their own. A tree's root is the first that is listed."""

    def __init__(self, trees: Array, ids: Array) -> None:
        require_below("nodes_treeids", trees, _MAX_ID)
        keys = trees * _MAX_ID + require_below("nodes_nodeids", ids, _MAX_ID)
        self._order = np.argsort(keys, stable=True)
        self._keys = keys[self._order]
        for twice in self._keys[1:][self._keys[1:] == self._keys[:-1]][:1]:
            raise ModelError("tree {} has two nodes of id {}.".format(*divmod(twice, _MAX_ID)))
        firsts = np.flatnonzero(np.diff(trees, prepend=-1))
        self.roots = np.sort(firsts[np.unique(trees[firsts], return_index=True)[1]])

    def find(self, name: str, trees: Array, ids: Array) -> Array:
        keys = trees * _MAX_ID + ids
        places = np.searchsorted(self._keys, keys)
        absent = np.append(self._keys, -1)[places] != keys
        absent |= (np.minimum(trees, ids) < 0) | (np.maximum(trees, ids) >= _MAX_ID)
        for i in np.flatnonzero(absent)[:1]:
            raise ModelError(f"{name} names node {ids[i]} of tree {trees[i]}, which is not there.")
        found: Array = self._order[places]
        return found


def by_positions(
    targets: int,
    *,
    tree_roots: Any,
    nodes_modes: Any,
    nodes_featureids: Any,
    nodes_splits: Any,
    nodes_truenodeids: Any,
    nodes_trueleafs: Any,
    nodes_falsenodeids: Any,
    nodes_falseleafs: Any,
    leaf_targetids: Any,
    leaf_weights: Any,
    membership_values: Any = (),
    nodes_missing_value_tracks_true: Any = (),
    nodes_hitrates: Any = (),
) -> Trees:
    modes = require_below("nodes_modes", integers("nodes_modes", nodes_modes), _OTHER + 1)
    count, weights = len(modes), either("leaf_weights", (), leaf_weights)
    tested = np.flatnonzero(modes == _OTHER)
    sets = _sets(either("membership_values", (), membership_values), len(tested))
    inner = count + sum(map(len, sets))

    def successors(side: str, given: Any, are_leaves: Any) -> Array:
        name, is_leaf = (
            f"nodes_{side}nodeids",
            integers(f"nodes_{side}leafs", are_leaves, count) != 0,
        )
        positions = integers(name, given, count)
        require_below(name, positions[is_leaf], len(weights))
        require_below(name, positions[~is_leaf], count)
        return np.where(is_leaf, positions + inner, positions)

    missing = integers("nodes_missing_value_tracks_true", nodes_missing_value_tracks_true, 0, count)
    features = integers("nodes_featureids", nodes_featureids, count)
    branches = Branches.of(
        require_below("nodes_featureids", features, _MAX_ID),
        np.where(modes == _OTHER, _EQUALS, modes),
        np.where(modes == _OTHER, 0, either("nodes_splits", (), nodes_splits, count)),
        successors("true", nodes_truenodeids, nodes_trueleafs),
        successors("false", nodes_falsenodeids, nodes_falseleafs),
        missing if missing.size else np.zeros(1),
    )
    target = integers("leaf_targetids", leaf_targetids, len(weights))
    votes = Votes(
        np.arange(len(weights)), require_below("leaf_targetids", target, targets), weights
    )
    roots = require_below("tree_roots", integers("tree_roots", tree_roots), count)
    return Trees(_with_searches(branches, tested, sets), roots, len(weights), votes)


def _sets(values: Array, count: int) -> list[Array]:
    """Each ends with a NaN."""
    ends = np.flatnonzero(np.isnan(values))
    if len(ends) != count:
        raise ModelError(f"membership_values has {len(ends)} sets, but {count} nodes need one.")
    return [np.unique(values[a + 1 : b]) for a, b in zip([-1, *ends], ends, strict=False)]


def _with_searches(branches: Branches, tested: Array, sets: list[Array]) -> Branches:
    """The `tested` nodes test for equality so far. Each becomes a binary search of its set."""
    nodes, added, first = branches.nodes, [], len(branches.nodes)
    for at, members in zip(tested, sets, strict=True):
        search = np.tile(nodes[at], (len(members), 1))
        middle = _bisect(search, 0, len(members), first, nodes[at, BELOW])
        nodes[at, [BELOW, ABOVE, EQUAL]] = middle
        added.append(search)
        first += len(members)
    return Branches(np.concatenate([nodes, *added]), np.concatenate([branches.thresholds, *sets]))


def _bisect(search: Array, start: int, end: int, first: int, absent: int) -> int:
    """Link the rows from `start` to `end`, and give the number of the node to begin with."""
    if start == end:
        return absent
    middle = (start + end) // 2
    search[middle, BELOW] = _bisect(search, start, middle, first, absent)
    search[middle, ABOVE] = _bisect(search, middle + 1, end, first, absent)
    return first + middle
