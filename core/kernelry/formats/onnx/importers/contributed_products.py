"""ONNX Runtime's products, fused with transposes, a factor or an activation."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.activations import BY_NAME, clip_by_attributes
from kernelry.formats.onnx.importers.convolution import conv
from kernelry.formats.onnx.importers.layers import gemm
from kernelry.formats.onnx.importers.windows import AUTO_PAD
from kernelry.formats.onnx.registry import imports_microsoft
from kernelry.ops.arrangement import moveaxis
from kernelry.ops.matmul import transposed_matmul

_ACTIVATIONS = {**BY_NAME, "Clip": clip_by_attributes}


@imports_microsoft("TransposeMatMul")
@imports_microsoft("FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    """Under `transBatch`, the rows are the first axis. A vector is its own transpose."""
    if (transBatchA or transBatchB) and not a.ndim == b.ndim >= 3:
        raise ModelError(f"transBatch needs equal ranks of 3 or more, not {a.shape} and {b.shape}.")
    a = moveaxis(a, 0, -2) if transBatchA else a
    b = moveaxis(b, 0, -2) if transBatchB else b
    y = transposed_matmul(a, b, bool(transA) and a.ndim > 1, bool(transB) and b.ndim > 1)
    return y if alpha == 1 else y * alpha


def _parameters(activation: str) -> list[str]:
    declared = signature(_ACTIVATIONS[activation]).parameters.values()
    return [parameter.name for parameter in declared if parameter.kind is parameter.KEYWORD_ONLY]


def _activated(y: Tensor, activation: str | None, values: Sequence[float]) -> Tensor:
    if activation is None:
        return y
    names = _parameters(activation)
    if len(values) != len(names):
        raise ModelError(f"{activation} takes the parameters {names}, but has {list(values)}.")
    return _ACTIVATIONS[activation](y, **dict(zip(names, values, strict=True)))


@imports_microsoft("FusedGemm", only={"activation": BY_NAME}, like=gemm)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attrs: Any,
) -> Tensor:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    values = [given[name] for name in _parameters(activation)] if activation else []
    return _activated(gemm(a, b, c, **attrs), activation, [x for x in values if x is not None])


@imports_microsoft("FusedConv", only={**AUTO_PAD, "activation": _ACTIVATIONS}, like=conv)
def fused_conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Tensor:
    y = conv(x, w, b, **attrs)
    return _activated(y if residual is None else y + residual, activation, activation_params)
