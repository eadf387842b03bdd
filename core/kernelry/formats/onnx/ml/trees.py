"""Tree ensembles."""

from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import Array, float32
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.ml.attributes import imports_ml
from kernelry.formats.onnx.ml.forest import Forest
from kernelry.formats.onnx.ml.scores import (
    KNOWN_TRANSFORM,
    TRANSFORMS,
    Classes,
    both_classes,
    transformed,
)
from kernelry.formats.onnx.ml.tree_tables import Trees, by_ids, by_positions, either
from kernelry.ops.creation import astype
from kernelry.ops.elementwise import where

# In the order in which TreeEnsemble numbers them.
_AGGREGATES = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}


class _Regression:
    def __init__(self, trees: Trees, targets: int, aggregate: str, base: Array, transform: str):
        self._forest = Forest(*trees, targets, _AGGREGATES[aggregate])
        self._aggregate, self._base, self._transform = aggregate, base, transform

    def scores(self, x: Tensor) -> Tensor:
        if self._aggregate == "SUM":
            return transformed(self._forest(x, self._base), self._transform)
        y = self._forest(x)
        if self._aggregate == "AVERAGE":
            y = y / self._forest.trees
        elif (has_votes := self._forest.has_votes(x)) is not None:
            y = where(has_votes, y, 0)
        return transformed(
            y + self._base.astype(y.dtype) if self._base.size else y, self._transform
        )


def _require_targets(count: Any) -> None:
    if not isinstance(count, int) or not 0 < count < 2**31:
        raise ModelError(f"n_targets is {count!r}, but must be a positive 32-bit integer.")


@imports_ml(
    "TreeEnsembleRegressor", only=KNOWN_TRANSFORM | {"aggregate_function": _AGGREGATES}, like=by_ids
)
class TreeEnsembleRegressor(_Regression):
    def __init__(
        self,
        *,
        n_targets: int,
        target_treeids: Any,
        target_nodeids: Any,
        target_ids: Any,
        target_weights: Any = (),
        target_weights_as_tensor: Any = None,
        base_values: Any = (),
        base_values_as_tensor: Any = None,
        aggregate_function: str = "SUM",
        post_transform: str = "NONE",
        **nodes: Any,
    ) -> None:
        _require_targets(n_targets)
        weights = either("target_weights", target_weights, target_weights_as_tensor)
        votes = target_treeids, target_nodeids, target_ids, weights
        base = either("base_values", base_values, base_values_as_tensor, 0, n_targets)
        trees = by_ids("target", votes, n_targets, **nodes)
        super().__init__(trees, n_targets, aggregate_function, base, post_transform)

    def __call__(self, x: Tensor) -> Tensor:
        return astype(self.scores(x), float32)


@imports_ml(
    "TreeEnsemble",
    since=5,
    only={"aggregate_function": range(len(_AGGREGATES)), "post_transform": range(len(TRANSFORMS))},
    like=by_positions,
)
class TreeEnsemble(_Regression):
    def __init__(
        self, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **nodes: Any
    ) -> None:
        _require_targets(n_targets)
        aggregate, transform = [*_AGGREGATES][aggregate_function], [*TRANSFORMS][post_transform]
        trees = by_positions(n_targets, **nodes)
        super().__init__(trees, n_targets, aggregate, np.zeros(0), transform)

    def __call__(self, x: Tensor) -> Tensor:
        y = self.scores(x)
        return astype(y, x.dtype) if x.dtype.kind == "f" else y


@imports_ml("TreeEnsembleClassifier", only=KNOWN_TRANSFORM, max_outputs=2, like=by_ids)
class TreeEnsembleClassifier:
    """Of two classes, converters let the leaves vote for the first alone, and mean the second.

    That score is a probability if no weight is negative, and otherwise a margin.
    """

    def __init__(
        self,
        *,
        class_treeids: Any,
        class_nodeids: Any,
        class_ids: Any,
        class_weights: Any = (),
        class_weights_as_tensor: Any = None,
        classlabels_int64s: Any = (),
        classlabels_strings: Any = (),
        base_values: Any = (),
        base_values_as_tensor: Any = None,
        post_transform: str = "NONE",
        **nodes: Any,
    ) -> None:
        self._classes = Classes(classlabels_int64s, classlabels_strings)
        self._transform, count = post_transform, self._classes.count
        weights = either("class_weights", class_weights, class_weights_as_tensor)
        trees = by_ids("class", (class_treeids, class_nodeids, class_ids, weights), count, **nodes)
        base = either("base_values", base_values, base_values_as_tensor, 0, 1, count)
        has_weights = np.bincount(trees.votes.targets, minlength=count) > 0
        # The one class of two that has all the weights.
        self._sole = int(has_weights[1]) if count == 2 and has_weights.sum() == 1 else None
        self._is_probability = bool((weights >= 0).all())
        self._base = np.pad(base, (0, count - base.size))
        if self._sole == 0 and base.size < 2:
            count, self._base = 1, base
        elif count == 2:
            self._base = self._base * has_weights
        # A class with no vote and no base value cannot win, though 0 may be the best score.
        self._checks_votes = self._sole is None and not base.size and not (weights > 0).all()
        self._forest = Forest(*trees, count, "sum")

    def __call__(self, x: Tensor) -> list[Tensor]:
        scores = self._forest(x, self._base)
        if self._sole is not None:
            score = scores[:, self._sole : self._sole + 1]
            labels = self._classes.at(score > (0.5 if self._is_probability else 0))
        elif self._checks_votes and (has_votes := self._forest.has_votes(x)) is not None:
            labels = self._classes.best(where(has_votes, scores, -np.inf))
        else:
            labels = self._classes.best(scores)
        if scores.shape[1] < self._classes.count:
            scores = both_classes(scores, self._transform, self._is_probability)
        else:
            scores = transformed(scores, self._transform)
        return [labels, astype(scores, float32)]
