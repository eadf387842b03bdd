"""From a model's raw scores to its outputs: transformed scores, and labels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import int64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.ml.attributes import constant, integers, texts
from kernelry.ops import reduction
from kernelry.ops.activations import sigmoid
from kernelry.ops.creation import astype
from kernelry.ops.elementwise import exp, log, sign, sqrt, where
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import concat, reshape
from kernelry.ops.normalization import softmax


def _softmax_but_zeros(scores: Tensor) -> Tensor:
    powers = exp(scores - reduction.max(scores, axis=1, keepdims=True))
    powers = where(abs(scores) <= 1e-7, 0, powers)
    return powers / reduction.sum(powers, axis=1, keepdims=True)


def _probit(p: Tensor) -> Tensor:
    """By Winitzki's approximate inverse of erf, which ONNX Runtime and onnx's reference use."""
    x, a = 2 * p - 1, 0.147
    logarithm = log((1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + logarithm / 2
    # sqrt(m * m + d) - m, without the cancellation.
    excess = -logarithm / a
    square = excess / (sqrt(middle * middle + excess) + middle)
    return sign(x) * sqrt(2 * where(abs(x) == 1, math.inf, square))


# In the order in which TreeEnsemble numbers them.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": softmax,
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_but_zeros,
    "PROBIT": _probit,
}
KNOWN_TRANSFORM = {"post_transform": TRANSFORMS}


def transformed(scores: Tensor, transform: str) -> Tensor:
    """Only PROBIT applies to a lone column."""
    return TRANSFORMS[transform if scores.shape[1] > 1 or transform == "PROBIT" else "NONE"](scores)


def both_classes(score: Tensor, transform: str, is_probability: bool) -> Tensor:
    """Two columns from that of the second class."""
    first = 1 - score if is_probability and transform != "LOGISTIC" else -score
    scores = concat([first, score], axis=1)
    return scores if transform.startswith("SOFTMAX") else transformed(scores, transform)


class Classes:
    """A classifier's labels. Strings are known by their positions until they leave the model."""

    def __init__(self, numbers: Any, strings: Any) -> None:
        listed, count = integers("classlabels", numbers), len(texts("classlabels", strings))
        if bool(listed.size) == bool(count):
            raise ModelError("it needs class labels: either integers or strings.")
        self.count = count or listed.size
        is_position = count or np.array_equal(listed, np.arange(self.count))
        self._labels = None if is_position else constant(listed)

    def at(self, positions: Tensor) -> Tensor:
        positions = astype(reshape(positions, positions.shape[:1]), int64)
        return positions if self._labels is None else take(self._labels, positions, axis=0)

    def best(self, scores: Tensor) -> Tensor:
        """Of equal scores, the first wins."""
        return self.at(reduction.argmax(scores, axis=1))
