"""Random numbers. An importer that has the parameter `random_key` is given its node's own."""

from collections.abc import Sequence

from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import FLOATING, DType, float32, float64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.operands import Ints
from kernelry.formats.onnx.registry import imports
from kernelry.formats.onnx.tensors import DTYPES
from kernelry.ops import random
from kernelry.ops.creation import astype

_FLOATS = {"dtype": [code for code, (dtype, *_) in DTYPES.items() if dtype in FLOATING]}


def _float_like(x: Tensor, dtype: int | None) -> DType:
    if dtype is None and x.dtype not in FLOATING:
        raise ModelError(f"its input is {x.dtype}, so it needs a float type as its dtype.")
    return x.dtype if dtype is None else DTYPES[dtype][0]


def _normal(
    key: Tensor, shape: Sequence[Length], dtype: DType, mean: float, scale: float
) -> Tensor:
    y = random.normal(key, shape, float64 if dtype == float64 else float32)
    return astype(y * scale + mean, dtype)


@imports("RandomNormal", only=_FLOATS)
def normal(
    *, random_key: Tensor, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return _normal(random_key, shape, DTYPES[dtype][0], mean, scale)


@imports("RandomNormalLike", only=_FLOATS)
def normal_like(
    x: Tensor, *, random_key: Tensor, dtype: int | None = None, mean: float = 0, scale: float = 1
) -> Tensor:
    return _normal(random_key, x.shape, _float_like(x, dtype), mean, scale)


@imports("RandomUniform", only=_FLOATS)
def uniform(
    *, random_key: Tensor, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0
) -> Tensor:
    return random.uniform(random_key, shape, DTYPES[dtype][0], low, high)


@imports("RandomUniformLike", only=_FLOATS)
def uniform_like(
    x: Tensor, *, random_key: Tensor, dtype: int | None = None, low: float = 0.0, high: float = 1.0
) -> Tensor:
    return random.uniform(random_key, x.shape, _float_like(x, dtype), low, high)


@imports("Bernoulli", since=15, only={"dtype": DTYPES})
def bernoulli(p: Tensor, *, random_key: Tensor, dtype: int | None = None) -> Tensor:
    return astype(random.bernoulli(random_key, p), p.dtype if dtype is None else DTYPES[dtype][0])
