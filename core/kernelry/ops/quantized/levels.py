"""Between floats and levels, and between signed levels and unsigned ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.names import NewName
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops.arguments import broadcast_shapes
from kernelry.ops.elementwise import clip
from kernelry.ops.promotion import cast, shared_dtype
from kernelry.ops.reduction import widened
from kernelry.ops.rounding import round
from kernelry.ops.sample_data import Rng, values

QUANTIZE, DEQUANTIZE = NewName("Quantize"), NewName("Dequantize")
BYTES = (dtypes.int8, dtypes.uint8)
_LEVELS = (*BYTES, dtypes.int16, dtypes.uint16)


def quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return dispatch(QUANTIZE, {"x": x, "scale": scale, "zero": zero}, {})


def dequantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return dispatch(DEQUANTIZE, {"x": x, "scale": scale, "zero": zero}, {})


def saturated(y: Tensor, zero: Tensor, low: int = -(2**16), high: int = 2**16) -> Tensor:
    """`y` counts steps from `zero`. That is added after rounding, or it would decide the ties."""
    y, limits = round(widened(y)), np.iinfo(zero.dtype)
    bounds = (min(max(bound, limits.min), limits.max) for bound in (low, high))
    return cast(clip(y + cast(zero, y.dtype), *bounds), zero.dtype)


def flipped(x: Tensor, dtype: DType) -> Tensor:
    """Bytes as `dtype`, moved by 128 if that is another. So must their zero point be."""
    return x if x.dtype == dtype else cast(x, dtype) ^ int(np.uint8(128).astype(dtype))


def random_levels(rng: Rng, shape: Shape, dtype: Any) -> Array:
    """The whole range, with its ends so common that any saturation shows."""
    limits = np.iinfo(dtype)
    anywhere = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    ends = rng.choice(np.array([limits.min, limits.max], dtype), shape)
    return np.asarray(np.where(rng.random(shape) < 0.3, ends, anywhere))


def _shape(op: str, inputs: Inputs) -> Shape:
    return broadcast_shapes(op, {name: x.shape for name, x in inputs.items()})


def _infer_quantize(inputs: Inputs, attrs: Attrs) -> Spec:
    shared_dtype(QUANTIZE, {name: inputs[name] for name in ("x", "scale")}, dtypes.FLOATING)
    return Spec(_shape(QUANTIZE, inputs), shared_dtype(QUANTIZE, {"zero": inputs["zero"]}, _LEVELS))


def _infer_dequantize(inputs: Inputs, attrs: Attrs) -> Spec:
    shared_dtype(DEQUANTIZE, {k: inputs[k] for k in ("x", "zero")}, (*_LEVELS, dtypes.int32))
    dtype = shared_dtype(DEQUANTIZE, {"scale": inputs["scale"]}, dtypes.FLOATING)
    return Spec(_shape(DEQUANTIZE, inputs), dtype)


def _quantize_by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    return saturated(inputs["x"] / inputs["scale"], inputs["zero"])


def _dequantize_by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    scale = widened(inputs["scale"])
    steps = cast(inputs["x"], scale.dtype) - cast(inputs["zero"], scale.dtype)
    return cast(steps * scale, inputs["scale"].dtype)


def _parameters(rng: Rng) -> Iterator[tuple[Shape, Inputs]]:
    cases = ((), ()), ((2, 3, 5), (3, 1)), ((1003,), ()), ((4, 37), (37,)), ((0, 3), ())
    for dtype in _LEVELS:
        for shape, own in cases if dtype in BYTES else cases[2:3]:
            # Powers of two, so that ties are exact and stay so at any precision.
            scale = np.asarray(2.0 ** rng.integers(-5, -1, own), np.float32)
            yield shape, {"scale": scale, "zero": random_levels(rng, own, dtype) // 2}


def _quantize_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for shape, parameters in _parameters(rng):
        yield {"x": np.asarray(np.round(values(rng, shape) * 64) / 64), **parameters}, {}
    x = np.array([np.inf, -np.inf, 1e9, -1e9, 0.5, 1.5, -0.5, 0.7], np.float32)
    yield {"x": x, "scale": np.float32(1), "zero": np.uint8(3)}, {}


def _dequantize_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for shape, parameters in _parameters(rng):
        yield {"x": random_levels(rng, shape, parameters["zero"].dtype), **parameters}, {}


register_op(
    QUANTIZE,
    ("x", "scale", "zero"),
    infer=_infer_quantize,
    decompositions=[Decomposition(_quantize_by_parts, ("RealDiv", "Round", "Add", "ClipByValue"))],
    samples=_quantize_samples,
    doc="round(x / scale) + zero, with ties to even, clipped to the dtype of zero: 8 or 16 bits. "
    "NaN gives any level.",
    kind="elementwise",
    layer=True,
    properties=["jumps", "quantizes"],
)
register_op(
    DEQUANTIZE,
    ("x", "scale", "zero"),
    infer=_infer_dequantize,
    decompositions=[Decomposition(_dequantize_by_parts, ("Sub", "Multiply"))],
    samples=_dequantize_samples,
    doc="(x - zero) * scale, in the dtype of scale.",
    kind="elementwise",
    layer=True,
)
