"""Matrix products, normalization and dropout."""

import math
from collections.abc import Callable
from functools import partial

from kernelry.engine.dtypes import bool_, float16, float32
from kernelry.engine.errors import ModelError
from kernelry.engine.tensor import Tensor
from kernelry.formats.onnx.registry import imports
from kernelry.ops import reduction
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.creation import astype, full
from kernelry.ops.elementwise import exp, log1p
from kernelry.ops.manipulation import permute_dims, reshape
from kernelry.ops.matmul import fused_matmul, matmul
from kernelry.ops.normalization import batch_norm, softmax

imports("MatMul")(matmul)


@imports("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ModelError(f"b {b.shape} must be a matrix.")
    bias = None if c is None or beta == 0 else c if beta == 1 else c * beta
    if alpha == 1 and a.dtype.kind == "f":
        return fused_matmul(a, b, bias, transpose_a=bool(transA), transpose_b=bool(transB))
    y = matmul(_transposed(a) if transA else a, _transposed(b) if transB else b)
    y = y if alpha == 1 else y * alpha
    return astype(y if bias is None else y + bias, a.dtype)


def _transposed(x: Tensor) -> Tensor:
    return x if x.ndim < 2 else permute_dims(x, (*range(x.ndim - 2), -1, -2))


@imports("BatchNormalization", since=7, only={"training_mode": (0,), "spatial": (1,)})
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # acts in training only
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    y = batch_norm(x, mean, variance, offset, scale, epsilon=epsilon, axis=min(1, x.ndim - 1))
    return astype(y, x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    if x.size == 0:
        return x
    wide = astype(x, float32) if x.dtype == float16 else x
    shifted = wide - reduction.max(wide, axis=axis, keepdims=True)
    # Each largest element adds exactly 1, which would swallow small terms if summed with them.
    largest = astype(shifted == 0, wide.dtype)
    small = reduction.sum(exp(shifted) - largest, axis=axis, keepdims=True)
    ties = reduction.sum(largest, axis=axis, keepdims=True) - 1
    return astype(shifted - log1p(small + ties), x.dtype)


def _along_axis(function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int = -1) -> Tensor:
    return function(x, axis)


def _from_axis_on(function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int = 1) -> Tensor:
    axis = normalize_axis("Softmax", axis, x.ndim)
    if axis == x.ndim - 1:
        return function(x, axis)
    rows = reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return reshape(function(rows, axis), x.shape)


for _op, _function in {"Softmax": softmax, "LogSoftmax": _log_softmax}.items():
    imports(_op)(partial(_from_axis_on, _function))
    imports(_op, since=13)(partial(_along_axis, _function))


@imports("Dropout", since=7, max_outputs=2)
def dropout_of_opset_7(x: Tensor, *, ratio: float = 0.5) -> list[Tensor]:
    return [x, full(x.shape, 1, dtype=x.dtype)]


@imports("Dropout", since=10, max_outputs=2)
def dropout_of_opset_10(x: Tensor, *, ratio: float = 0.5) -> list[Tensor]:
    return dropout(x)


@imports("Dropout", since=12, max_outputs=2)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> list[Tensor]:
    if training_mode is not None and training_mode and (ratio is None or ratio):
        raise ModelError("training mode is not supported. Export the model for inference.")
    return [x, full(x.shape, True, dtype=bool_)]
