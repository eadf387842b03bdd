"""Support vector machines, laid out as libsvm has them.

A classifier is one machine for each pair of classes (i, j), i < j, which votes for i if its score
is positive. The vectors are sorted by class, and each has a coefficient for every other class.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import Array, float32, float64
from kernelry.engine.data.tensor import Tensor
from kernelry.formats.limits import count_steps
from kernelry.formats.onnx.ml.attributes import (
    as_rows,
    constant,
    imports_ml,
    integers,
    matrix,
    reals,
    require_below,
)
from kernelry.formats.onnx.ml.linear import Affine
from kernelry.formats.onnx.ml.scores import KNOWN_TRANSFORM, Classes, both_classes, transformed
from kernelry.ops import reduction
from kernelry.ops.activations import sigmoid
from kernelry.ops.creation import astype, full
from kernelry.ops.elementwise import clip, exp, tanh, where
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import concat, permute_dims

_KERNELS = {"kernel_type": ("LINEAR", "POLY", "RBF", "SIGMOID")}
# RBF's exponent is a difference of terms. Past this size, float32 would lose its digits.
_LARGEST_FLOAT32_TERM = 16


class _Similarities:
    """The kernel function of each row and each support vector."""

    def __init__(self, vectors: Array, kind: str, parameters: Any) -> None:
        given: list[float] = reals("kernel_params", parameters, 0, 3).tolist()
        self._gamma, self._offset, self._degree = given or (0.0, 0.0, 0.0)
        self._kind, self._features, self._dtype = kind, vectors.shape[1], float32
        if kind == "RBF":
            self._centre = constant(centre := vectors.mean(axis=0))
            vectors = vectors.astype(np.float64) - centre
            squares = self._gamma * (vectors * vectors).sum(axis=1)
            self._dtype = float64 if squares.max() > _LARGEST_FLOAT32_TERM else float32
            self._squares = constant(squares.astype(self._dtype))
            vectors = (2 * self._gamma * vectors).astype(self._dtype)
        self._vectors = constant(vectors.T)

    def __call__(self, x: Tensor) -> Tensor:
        x = as_rows(x, self._features)
        if self._kind == "RBF":
            x = astype(x, self._dtype) - self._centre
            own = self._gamma * reduction.sum(x * x, axis=1, keepdims=True)
            return exp(astype(x @ self._vectors - self._squares - own, float32))
        products = x @ self._vectors
        if self._kind == "LINEAR":
            return products
        shifted = self._gamma * products + self._offset
        return tanh(shifted) if self._kind == "SIGMOID" else shifted**self._degree


@imports_ml("SVMRegressor", only=KNOWN_TRANSFORM | _KERNELS)
class SVMRegressor:
    """ONNX Runtime applies no `post_transform` here."""

    def __init__(
        self,
        *,
        coefficients: Any,
        rho: Any,
        n_supports: int = 0,
        support_vectors: Any = (),
        kernel_type: str = "LINEAR",
        kernel_params: Any = (),
        one_class: int = 0,
        post_transform: str = "NONE",
    ) -> None:
        self._similarities, self._one_class = None, bool(one_class)
        if n_supports:
            vectors = matrix("support_vectors", support_vectors, n_supports)
            self._similarities = _Similarities(vectors, kernel_type, kernel_params)
            reals("coefficients", coefficients, n_supports)
        self._scores = Affine(matrix("coefficients", coefficients, 1), reals("rho", rho, 1))

    def __call__(self, x: Tensor) -> Tensor:
        x = self._similarities(x) if self._similarities else as_rows(x, self._scores.features)
        y = self._scores(x)
        return astype(y > 0, float32) * 2 - 1 if self._one_class else y


@imports_ml("SVMClassifier", only=KNOWN_TRANSFORM | _KERNELS, max_outputs=2)
class SVMClassifier:
    def __init__(
        self,
        *,
        coefficients: Any,
        rho: Any,
        vectors_per_class: Any = (),
        support_vectors: Any = (),
        kernel_type: str = "LINEAR",
        kernel_params: Any = (),
        prob_a: Any = (),
        prob_b: Any = (),
        classlabels_ints: Any = (),
        classlabels_strings: Any = (),
        post_transform: str = "NONE",
    ) -> None:
        self._classes = Classes(classlabels_ints, classlabels_strings)
        self._transform, self._linear, count = post_transform, None, self._classes.count
        sizes = integers("vectors_per_class", vectors_per_class, 0, count)
        if not sizes.any():
            weights = matrix("coefficients", coefficients, count)
            self._linear = Affine(weights, reals("rho", rho, 1, count)[:1])
            return
        total = int(require_below("vectors_per_class", sizes, 2**31).sum())
        vectors = matrix("support_vectors", support_vectors, total)
        self._similarities = _Similarities(vectors, kernel_type, kernel_params)
        weights = reals("coefficients", coefficients, (count - 1) * total)
        self._weights = constant(matrix("coefficients", weights, count - 1).T)
        self._ends, pairs = [0, *np.cumsum(sizes).tolist()], count * (count - 1) // 2
        self._rho = constant(reals("rho", rho, pairs))
        self._slopes = constant(reals("prob_a", prob_a, 0, pairs))
        self._shifts = constant(reals("prob_b", prob_b, self._slopes.size))

    def __call__(self, x: Tensor) -> list[Tensor]:
        if self._linear:
            scores = self._linear(as_rows(x, self._linear.features))
            return [self._classes.best(scores), transformed(scores, self._transform)]
        scores = self._of_pairs(self._similarities(x))
        wins = self._by_opponent(astype(scores > 0, float32))
        labels = self._classes.best(reduction.sum(wins, axis=2))
        if self._slopes.size:
            chances = clip(sigmoid(-(scores * self._slopes + self._shifts)), 1e-7, 1 - 1e-7)
            scores = _coupled(self._by_opponent(chances))
        elif self._classes.count == 2:
            return [labels, both_classes(scores, self._transform, self._transform != "NONE")]
        return [labels, transformed(scores, self._transform)]

    def _of_pairs(self, similarities: Tensor) -> Tensor:
        count = self._classes.count
        if count == 2:
            return similarities @ self._weights + self._rho
        parts = [similarities[:, a:b] @ self._weights[a:b] for a, b in pairwise(self._ends)]
        shares, (i, j) = concat(parts, axis=1), np.triu_indices(count, 1)
        first, second = i * (count - 1) + j - 1, j * (count - 1) + i
        return take(shares, first, axis=1) + take(shares, second, axis=1) + self._rho

    def _by_opponent(self, chances: Tensor) -> Tensor:
        """From the first class's chance in each pair, that of i against j at [row, i, j]."""
        upper = np.triu(np.ones((self._classes.count,) * 2, np.float32), 1)
        pair = np.zeros(upper.shape, np.int64)
        pair[upper > 0] = np.arange(chances.shape[1])
        return take(chances, pair + pair.T, axis=1) * (upper - upper.T) + upper.T


def _coupled(chances: Tensor) -> Tensor:
    """The probabilities p that minimize p'Qp: Wu, Lin and Weng's second method.

    libsvm stops well short of the minimum, so each row here takes the same steps and stops at the
    same one. Rows stop within about log2(classes) + 2 sweeps, and a graph holds two more.
    """
    rows, count, _ = chances.shape
    sweeps, unit = count.bit_length() + 3, np.eye(count, dtype=np.float32)
    count_steps(sweeps * count)
    diagonal = reduction.sum(chances * chances, axis=1)
    q = unit * diagonal[:, None] - chances * permute_dims(chances, (0, 2, 1))
    p = full((rows, count), 1 / count, dtype=float32)
    for _ in range(sweeps):
        moved, qp = p, reduction.sum(q * p[:, None], axis=2)
        gap = abs(qp - reduction.sum(p * qp, axis=1, keepdims=True))
        for i in range(count):
            pqp = reduction.sum(moved * qp, axis=1, keepdims=True)
            step = (pqp - qp[:, i : i + 1]) / diagonal[:, i : i + 1]
            moved, qp = (moved + step * unit[i]) / (1 + step), (qp + step * q[:, i]) / (1 + step)
        p = where(reduction.max(gap, axis=1, keepdims=True) < 0.005 / count, p, moved)
    return p
