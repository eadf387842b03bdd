"""Batch normalization and softmax."""

from typing import Any

import numpy as np

from kernelry_cpu.impl.backend import Array, implements, widened
from kernelry_cpu.impl.reduction import total


@implements("FusedBatchNorm")
def batch_norm(
    x: Array, mean: Array, variance: Array, epsilon: float, offset: Any = None, scale: Any = 1
) -> Any:
    y = (widened(x) - mean) * (scale / np.sqrt(widened(variance) + epsilon))
    return (y if offset is None else y + offset).astype(x.dtype, copy=False)


@implements("Softmax")
def softmax(x: Array, axis: int) -> Any:
    powers = np.exp(widened(x) - x.max(axis, keepdims=True, initial=-np.inf))
    powers /= total(powers, (axis,), keep_dims=True)
    return powers.astype(x.dtype, copy=False)
