"""The layouts of weights, written with ops, so that exported code can make them itself.

Each gives the same bytes as the NumPy function that its kernel has for the key.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.products.integers import QUAD
from kernelry_cpu.kernels.products.toom_cook import Transform, WholeTransform
from kernelry_cpu.program.lengths import Numbers
from kernelry_cpu.program.views import Buffer


def layout_of(buffer: Buffer) -> Callable[[kr.Tensor], kr.Tensor] | None:
    """None for one that only the host can make."""
    key: Any = buffer.layout and buffer.layout[0]
    match key:
        case None:
            return lambda x: x
        case "panels", shape, perm, part, "int32":
            return lambda x: _panels(kr.permute_dims(x.reshape((*shape, 4)), (*perm, 4)), *part[3:])
        case "panels", shape, perm, part, "" | "float16":
            return lambda x: _panels(
                kr.astype(kr.permute_dims(x.reshape(shape), perm), buffer.dtype), *part[3:]
            )
        case "quads", shape, perm, whole:
            return lambda x: _quads(kr.permute_dims(x.reshape(shape), perm), whole[4])
        case "winograd", transform, width, zeros:
            return partial(_transformed, transform, width, zeros)
    return None


def _in_groups(x: kr.Tensor, axis: int, size: int) -> kr.Tensor:
    """With an axis split in two, after zeros have filled its last group."""
    if missing := -x.shape[axis] % size:
        x = kr.pad(x, [(0, missing * (i == axis)) for i in range(x.ndim)])
    return x.reshape((*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :]))


def _panels(x: kr.Tensor, part_depth: int, width: int) -> kr.Tensor:
    """From [batch, taps, depth, columns], and perhaps an axis for the bytes of a word."""
    panels = kr.moveaxis(_in_groups(x, 3, width), 3, 1)
    starts = range(0, x.shape[2], part_depth)
    return kr.concat([panels[:, :, :, i : i + part_depth] for i in starts], axis=None)


def _quads(x: kr.Tensor, width: int) -> kr.Tensor:
    lines = kr.moveaxis(_in_groups(x, 2, QUAD), 3, 4)
    sums = kr.sum(kr.astype(x, kr.int32), axis=(1, 2), dtype=kr.int32)
    as_bytes = kr.astype(sums[..., None] >> np.arange(0, 32, 8, dtype=np.int32), x.dtype)
    return kr.concat([_panels(lines, int(lines.shape[2]), width), as_bytes], axis=None)


def _transformed(
    transform: Transform | WholeTransform, width: int, zeros: Numbers, x: kr.Tensor
) -> kr.Tensor:
    both_axes = np.kron(transform.of_filter(), transform.of_filter()).astype(np.float32)
    x = (
        kr.astype(x, kr.float32) - np.array(zeros, np.float32)
        if zeros
        else kr.astype(x, kr.float32)
    )
    taps = kr.moveaxis(_in_groups(x, 3, width), 3, 0)
    y = kr.matmul(both_axes, taps.reshape((taps.shape[0], 9, -1)))
    if isinstance(transform, Transform):
        return y
    return kr.astype(y.reshape((-1, 2, width)).mT, kr.int16)
