"""Matrix products, softmax and dropout."""

import math
from collections.abc import Callable
from functools import partial

from kernelry.engine.data.dtypes import bool_, float16
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.operands import wide
from kernelry.formats.onnx.registry import imports
from kernelry.linalg import det
from kernelry.ops import reduction
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.arrangement import matrix_transpose
from kernelry.ops.contraction import einsum
from kernelry.ops.creation import astype, full
from kernelry.ops.dynamic_indexing import one_hot
from kernelry.ops.elementwise import exp
from kernelry.ops.log_sum_exp import held_maximum, shifted_log_sum_exp
from kernelry.ops.manipulation import reshape
from kernelry.ops.matmul import fused_matmul, matmul
from kernelry.ops.normalization import softmax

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
    y = matmul(matrix_transpose(a) if transA else a, matrix_transpose(b) if transB else b)
    y = y if alpha == 1 else y * alpha
    return astype(y if bias is None else y + bias, a.dtype)


@imports("Einsum")
def einstein_sum(first: Tensor, *rest: Tensor, equation: str) -> Tensor:
    return astype(einsum(equation, first, *rest), first.dtype)


@imports("Det")
def determinant(x: Tensor) -> Tensor:
    return astype(det(wide(x)), x.dtype)


def softmax_along(x: Tensor, axis: int) -> Tensor:
    if x.dtype != float16 or not 0 < x.shape[normalize_axis("Softmax", axis, x.ndim)] < 2**15:
        return softmax(x, axis)
    # The standard defines it by these steps, each rounded to float16. A longer sum could overflow.
    powers = exp(x - reduction.max(x, axis=axis, keepdims=True))
    return powers / reduction.sum(powers, axis=axis, keepdims=True)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """Slower than kr.nn's, but a result near 0 keeps its digits."""
    if x.size == 0:
        return exp(x)
    y = wide(x)
    y = y - held_maximum(y, axis)
    return astype(y - shifted_log_sum_exp(y, axis), x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if x.size == 0:
        return x
    return one_hot(reduction.argmax(x, axis=axis), x.shape[axis], dtype=x.dtype, axis=axis)


def along_axis(function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int = -1) -> Tensor:
    return function(x, axis)


def from_axis_on(function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int = 1) -> Tensor:
    axis = normalize_axis("Softmax", axis, x.ndim)
    if axis == x.ndim - 1:
        return function(x, axis)
    rows = reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return reshape(function(rows, axis), x.shape)


for _op, _function in {
    "Softmax": softmax_along,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}.items():
    imports(_op)(partial(from_axis_on, _function))
    imports(_op, since=13)(partial(along_axis, _function))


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
