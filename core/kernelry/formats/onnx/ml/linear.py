"""Linear models."""

from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import Array, float32, float64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.ml.attributes import as_rows, constant, imports_ml, matrix, reals
from kernelry.formats.onnx.ml.scores import KNOWN_TRANSFORM, Classes, both_classes, transformed
from kernelry.ops.creation import astype


class Affine:
    """`x @ weights.T + bias`, in the dtype of `x`."""

    def __init__(self, weights: Array, bias: Array) -> None:
        self.features = weights.shape[1]
        self._weights = constant(weights.T)
        self._bias = constant(np.resize(bias, len(weights))) if bias.size else None

    def __call__(self, x: Tensor) -> Tensor:
        y = x @ astype(self._weights, x.dtype)
        return y if self._bias is None else y + self._bias


@imports_ml("LinearRegressor", only=KNOWN_TRANSFORM)
class LinearRegressor:
    def __init__(
        self,
        *,
        coefficients: Any,
        intercepts: Any = (),
        targets: int = 1,
        post_transform: str = "NONE",
    ) -> None:
        weights = matrix("coefficients", coefficients, targets)
        self._scores = Affine(weights, reals("intercepts", intercepts, 0, targets))
        self._transform = post_transform

    def __call__(self, x: Tensor) -> Tensor:
        rows = as_rows(x, self._scores.features, float64 if x.dtype == float64 else float32)
        return astype(transformed(self._scores(rows), self._transform), float32)


@imports_ml("LinearClassifier", only=KNOWN_TRANSFORM, max_outputs=2)
class LinearClassifier:
    def __init__(
        self,
        *,
        coefficients: Any,
        intercepts: Any = (),
        classlabels_ints: Any = (),
        classlabels_strings: Any = (),
        multi_class: int = 0,
        post_transform: str = "NONE",
    ) -> None:
        self._classes = Classes(classlabels_ints, classlabels_strings)
        bias, count = reals("intercepts", intercepts), self._classes.count
        columns = bias.size or count
        if columns != count and (columns, count) != (1, 2):
            raise ModelError(f"it has {columns} intercepts for {count} classes.")
        self._scores = Affine(matrix("coefficients", coefficients, columns), bias)
        self._transform = post_transform

    def __call__(self, x: Tensor) -> list[Tensor]:
        scores = self._scores(as_rows(x, self._scores.features))
        if scores.shape[1] < self._classes.count:
            return [self._classes.at(scores > 0), both_classes(scores, self._transform, True)]
        return [self._classes.best(scores), transformed(scores, self._transform)]
