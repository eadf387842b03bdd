"""Between floats and levels: for a whole tensor, along an axis, or in blocks."""

from collections.abc import Callable

import numpy as np

from kernelry.engine.data.dtypes import uint8
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.registry import imports
from kernelry.formats.onnx.tensors import DTYPES, ENCODED, FOUR_BIT_TYPES
from kernelry.ops import reduction
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.creation import asarray, zeros
from kernelry.ops.elementwise import clip, maximum, minimum, where
from kernelry.ops.manipulation import along, pad_along, reshape
from kernelry.ops.promotion import cast
from kernelry.ops.quantized import levels

_TYPES = dict.fromkeys(("output_dtype", "precision"), (0, *DTYPES))


def is_four_bit(x: Tensor | None) -> bool:
    """Whether the file has it as int4 or uint4. Here each of its levels has a byte."""
    return x is not None and getattr(x._storage, "encoding", "") == "4-bit"


def given_or_zero(zero: Tensor | None, like: Tensor) -> Tensor:
    return asarray(np.zeros((), like.dtype)) if zero is None else zero


def with_parameters(
    function: Callable[..., Tensor], x: Tensor, scale: Tensor, zero: Tensor, axis: int, block: int
) -> Tensor:
    """`function(x, scale, zero)`, with those two made to broadcast against `x`."""
    given = (scale, zero)
    if all(each.size == 1 for each in given):
        return function(x, *(reshape(each, ()) if each.ndim else each for each in given))
    axis = normalize_axis("quantization", axis, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if block < 0:
        raise ModelError(f"block_size is {block}. Use a positive one, or 0 for no blocks.")
    block = min(block, max(length, 1))
    count = -(-length // block) if block else length
    wanted = (*before, count, *after) if block else (length,)

    def spread(each: Tensor) -> Tensor:
        if each.size == 1:
            return reshape(each, ())
        own = each.shape
        fits = (n in (1, m) for n, m in zip(own, wanted, strict=True))
        if len(own) != len(wanted) or not all(fits):
            raise ModelError(
                f"a scale or zero point is {own}, but axis {axis} of {x.shape} needs {wanted}."
            )
        shape = (*own[: axis + 1], 1, *own[axis + 1 :]) if block else (length, *[1] * len(after))
        return reshape(each, shape)

    scale, zero = map(spread, given)
    if not block:
        return function(x, scale, zero)
    whole = x if count * block == length else pad_along(x, axis, 0, count * block - length)
    y = function(reshape(whole, (*before, count, block, *after)), scale, zero)
    y = reshape(y, whole.shape)
    return y if whole is x else along(y, axis, slice(length))


@imports("QuantizeLinear", only={**_TYPES, "output_dtype": (0, *DTYPES, *FOUR_BIT_TYPES)})
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # concerns the 8-bit floats only
) -> Tensor:
    has_four_bits = output_dtype in FOUR_BIT_TYPES or is_four_bit(zero)
    stated = DTYPES.get(output_dtype) or ENCODED.get(output_dtype)
    dtype = stated[0] if stated else uint8 if zero is None else zero.dtype
    # Like ONNX Runtime. A quotient in float16 would be several levels off at 16 bits.
    working = DTYPES[precision][0] if precision else np.result_type(scale.dtype, np.float32)
    offset = asarray(np.zeros((), dtype)) if zero is None else cast(zero, dtype)
    y = with_parameters(
        levels.quantize, cast(x, working), cast(scale, working), offset, axis, block_size
    )
    return clip(y, *((0, 15) if dtype == uint8 else (-8, 7))) if has_four_bits else y


@imports("DequantizeLinear", only=_TYPES)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = DTYPES[output_dtype][0] if output_dtype else scale.dtype
    scale = cast(scale, np.result_type(dtype, scale.dtype))
    y = with_parameters(levels.dequantize, x, scale, given_or_zero(zero, x), axis, block_size)
    return cast(y, dtype)


@imports("DynamicQuantizeLinear", max_outputs=3)
def quantize_dynamically(x: Tensor) -> list[Tensor]:
    seen = x if x.size else zeros(1, dtype=x.dtype)
    low, high = minimum(reduction.min(seen), 0), maximum(reduction.max(seen), 0)
    scale = where(high == low, 1, (high - low) / 255)
    zero = levels.quantize(-low, scale, asarray(np.zeros((), uint8)))
    return [levels.quantize(x, scale, zero), scale, zero]
