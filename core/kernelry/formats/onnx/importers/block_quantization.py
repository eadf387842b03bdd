"""ONNX Runtime's operators on weights of 2, 4 or 8 bits, with a scale for each block."""

import math

from kernelry.engine.data.dtypes import uint8
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.quantization import given_or_zero, is_four_bit, with_parameters
from kernelry.formats.onnx.registry import imports_microsoft
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.creation import full
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import reshape
from kernelry.ops.matmul import fused_matmul
from kernelry.ops.promotion import cast
from kernelry.ops.quantized.blocks import BLOCK_STEP, block_matmul, packed, unpacked
from kernelry.ops.quantized.levels import dequantize

_BITS = {"bits": (2, 4, 8)}
_INT8 = 4


def _shaped(name: str, x: Tensor, shape: Shape) -> Tensor:
    """Older files flatten these."""
    if x.size != math.prod(shape):
        raise ModelError(f"{name} is {x.shape}, but K, N, bits and block_size need {shape}.")
    return x if x.shape == shape else reshape(x, shape)


@imports_microsoft(
    "MatMulNBits", only={**_BITS, "accuracy_level": range(5), "weight_prepacked": (0,)}
)
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    if block_size <= 0 or block_size % BLOCK_STEP or min(K, N) < 0 or a.shape[-1:] != (K,):
        raise ModelError(
            f"A is {a.shape}, with K={K}, N={N} and block_size={block_size}. A's last axis must "
            f"be K, and block_size a multiple of {BLOCK_STEP}."
        )
    table = N, -(-K // block_size)
    b, scales = _shaped("B", b, (*table, block_size * bits // 8)), _shaped("scales", scales, table)
    if zeros is not None and zeros.dtype == uint8:
        zeros = unpacked(_shaped("zero_points", zeros, (N, -(-table[1] * bits // 8))), bits)
        zeros = cast(zeros[:, : table[1]], a.dtype)
    if zeros is not None:
        zeros = _shaped("zero_points", zeros, table)
    elif bits == 2 or groups is not None:
        zeros = full(table, 2 ** (bits - 1), dtype=a.dtype)
    if groups is not None:
        levels = reshape(unpacked(b, bits), (N, table[1] * block_size))[:, :K]
        zeros, scales = (take(x, groups[:K], axis=1) for x in (zeros, scales))
        return fused_matmul(a, (cast(levels, a.dtype) - zeros) * scales, bias, transpose_b=True)
    if bits == 2:
        b, bits = packed(unpacked(b, bits), 4), 4
    rows = reshape(a, (math.prod(a.shape[:-1]), K))
    attrs = {"bits": bits, "block_size": block_size, "rounds_a": accuracy_level == _INT8}
    return reshape(block_matmul(rows, b, scales, zeros, bias, **attrs), (*a.shape[:-1], N))


@imports_microsoft("GatherBlockQuantized", only=_BITS)
def gather_blocks(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only the rows that are picked become floats."""
    picked, blocked = (normalize_axis("gather", i, data.ndim) for i in (gather_axis, quantize_axis))
    is_packed = not is_four_bit(data)
    if (is_packed and (data.dtype, picked, blocked) != (uint8, 0, data.ndim - 1)) or block_size < 1:
        raise ModelError(
            "its data must be int4 or uint4 weights, or uint8 that is gathered along its first "
            "axis and quantized along its last, with a positive block_size."
        )
    shape = list(data.shape)
    shape[blocked] = -(-shape[blocked] * (8 // bits if is_packed else 1) // block_size)
    if scales.shape != tuple(shape):
        raise ModelError(f"scales is {scales.shape}, but data {data.shape} needs {tuple(shape)}.")
    levels, places = take(data, indices, axis=picked), indices
    if picked == blocked:
        places = indices % data.shape[picked] // block_size
    scales = take(scales, places, axis=picked)
    zeros = None if zeros is None else take(zeros, places, axis=picked)
    if is_packed:
        levels, middle = unpacked(levels, bits), full((), 2 ** (bits - 1), dtype=uint8)
        zeros = middle if zeros is None else unpacked(zeros, bits)[..., : shape[blocked]]
    zeros = given_or_zero(zeros, levels)
    if picked == blocked:
        return dequantize(levels, scales, zeros)
    axis = blocked + (indices.ndim - 1 if blocked > picked else 0)
    return with_parameters(dequantize, levels, scales, zeros, axis, block_size)
