"""A product of floats with weights of 4 or 8 bits, which have a scale for each block of the depth.

    y[m, n] = bias[n] + sum(a[m, k] * (level[n, k] - zeros[n, j]) * scales[n, j] for each k)

where `j = k // block_size`. `b` is uint8 `[columns, blocks, block_size * bits / 8]`, as in ONNX
Runtime: levels are unsigned, an even k is the low nibble, and the last block is padded.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import FLOATING, require_dtype, uint8
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.names import NewName
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops.arguments import require_bool
from kernelry.ops.arrangement import stack
from kernelry.ops.manipulation import reshape
from kernelry.ops.matmul import fused_matmul
from kernelry.ops.promotion import cast, shared_dtype
from kernelry.ops.reduction import widened
from kernelry.ops.sample_data import Rng, values

MATMUL_NBITS = NewName("MatMulNBits")
_DEFAULTS: Attrs = {"bits": 4, "block_size": 32, "rounds_a": False}
BLOCK_STEP = 8


def block_matmul(
    a: Tensor, b: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, **attrs: Any
) -> Tensor:
    given = {"a": a, "b": b, "scales": scales, "zeros": zeros, "bias": bias}
    inputs = {name: x for name, x in given.items() if x is not None}
    return dispatch(MATMUL_NBITS, inputs, {**_DEFAULTS, **attrs})


def unpacked(x: Tensor, bits: int) -> Tensor:
    """A byte for each level along the last axis. The low bits come first."""
    if bits == 8:
        return x
    levels = stack([(x >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], axis=-1)
    return reshape(levels, (*x.shape[:-1], x.shape[-1] * 8 // bits))


def packed(levels: Tensor, bits: int) -> Tensor:
    """The reverse of `unpacked`, for 4 or 8 bits."""
    return levels if bits == 8 else levels[..., ::2] | (levels[..., 1::2] << 4)


def _by_floats(inputs: Inputs, attrs: Attrs) -> Tensor:
    a, scales = inputs["a"], widened(inputs["scales"])
    zeros = widened(inputs["zeros"])[..., None] if "zeros" in inputs else 2 ** (attrs["bits"] - 1)
    weights = (cast(unpacked(inputs["b"], attrs["bits"]), scales.dtype) - zeros) * scales[..., None]
    weights = reshape(weights, (scales.shape[0], scales.shape[1] * attrs["block_size"]))
    weights = weights if weights.shape[1] == a.shape[1] else weights[:, : a.shape[1]]
    return fused_matmul(a, cast(weights, a.dtype), inputs.get("bias"), transpose_b=True)


def _infer(inputs: Inputs, attrs: Attrs) -> Spec:
    op, bits, block = MATMUL_NBITS, attrs["bits"], attrs["block_size"]
    require_bool(op, "rounds_a", attrs["rounds_a"])
    is_block = type(block) is int and 0 < block < 2**31 and block % BLOCK_STEP == 0
    if type(bits) is not int or bits not in (4, 8) or not is_block:
        raise ArgumentError(
            f"{op}: bits is {bits!r} and block_size {block!r}. "
            f"Use 4 or 8, and a multiple of {BLOCK_STEP}."
        )
    require_dtype(f"{op} (b)", inputs["b"].dtype, (uint8,))
    dtype = shared_dtype(op, {name: x for name, x in inputs.items() if name != "b"}, FLOATING)
    a, b = inputs["a"].shape, inputs["b"].shape
    if len(a) != 2 or len(b) != 3:
        raise ShapeError(f"{op}: a is {a} and b {b}. Pass a matrix, and [columns, blocks, bytes].")
    table = b[0], (a[1] + block - 1) // block
    wanted = {"b": (*table, block * bits // 8), "scales": table, "zeros": table, "bias": b[:1]}
    for name, shape in wanted.items():
        if name in inputs and inputs[name].shape != shape:
            raise ShapeError(
                f"{op}: {name} is {inputs[name].shape}, but a depth of {a[1]} in blocks of "
                f"{block} needs {shape}."
            )
    return Spec((a[0], b[0]), dtype)


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    # The rows, the depth, the columns and the block's size
    cases = (3, 16, 5, 16), (1, 96, 67, 32), (13, 70, 32, 32), (7, 256, 19, 128), (2, 20, 3, 8)
    for i, (rows, depth, columns, block) in enumerate((*cases, (0, 16, 2, 16), (2, 0, 3, 16)) * 2):
        bits, table = (4, 8)[i > 6], (columns, -(-depth // block))
        inputs = {
            "a": values(rng, (rows, depth)),
            "b": rng.integers(0, 256, (*table, block * bits // 8), np.uint8),
            "scales": values(rng, table) / 2**bits / 9,
        }
        if i % 2:
            inputs["zeros"] = (rng.integers(0, 2 << bits, table) / 2).astype(np.float32)
        if i % 3:
            inputs["bias"] = values(rng, (columns,))
        if rounds := i % 7 in (1, 2):
            # Rounding loses nothing of these, so the result is as exact as any.
            inputs["a"] = (rng.integers(-127, 127, (rows, depth)) / 64).astype(np.float32)
            inputs["a"][:, ::block] = 127 / 64
        yield inputs, {"bits": bits, "block_size": block, "rounds_a": rounds}


register_op(
    MATMUL_NBITS,
    ("a", "b", "scales", "zeros?", "bias?"),
    _DEFAULTS,
    infer=_infer,
    decompositions=[Decomposition(_by_floats, ("_FusedMatMul",))],
    samples=_samples,
    doc="a [rows, depth] times weights (level - zeros) * scales, plus bias. b is uint8 [columns, "
    "blocks, block_size * bits / 8], with unsigned levels and the low nibble first. scales and "
    "zeros are floats [columns, blocks]; zeros is 2 ** (bits - 1) if absent. With rounds_a, a "
    "kernel may first round each block of a to multiples of its largest magnitude / 127.",
    kind="product",
    weights=("b", "scales", "zeros"),
)
