"""The macros and arguments of `factors.cl`: weights laid out, as narrow as they came."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from kernelry_gpu.encoder import Encoder, Operand
from kernelry_gpu.kernels.epilogue import sum_type
from kernelry_gpu.kernels.mapping import as_bits, copy_into, fill, reshaped, with_padding
from kernelry_gpu.kernels.table import Task
from kernelry_gpu.layout import FLOAT16, FLOAT32, UINT16, DType, Shape, View, ceil_div, round_up
from kernelry_gpu.limits import MAX_ELEMENTS
from kernelry_gpu.sources import c_type


class Weights(NamedTuple):
    operand: Operand
    # Tells apart the ways in which one tensor can be read as matrices.
    key: Hashable
    # The matrices, their cells, a cell's rows, and the columns. A row of blocks is four terms.
    shape: Shape
    as_matrices: Callable[[Encoder, View], View]


class Factors(NamedTuple):
    macros: dict[str, Any]
    arguments: tuple[Any, ...]


def plain_factors(x: View) -> Factors:
    """For a kernel that has no weights."""
    return Factors({"WEIGHT": "TYPE", "PLAIN_WEIGHTS": 1}, (*[x.block] * 5, *[(0, 0, 0, 0)] * 2))


def factors_of(
    encoder: Encoder, task: Task, x: View, weights: Weights, width: int, cell_rows: int
) -> Factors:
    """The weights become panels of `width` columns, with `cell_rows` rows for each cell."""
    count, cells, _, columns = weights.shape
    inputs, dtype, pitch = task.inputs, sum_type(task), round_up(columns, width)
    stored, macros = _format(encoder, task, weights.operand)

    def in_panels(encoder: Encoder, given: View) -> View:
        matrices = weights.as_matrices(encoder, given)
        if stored == UINT16 and matrices.dtype == FLOAT32:
            # The upper halves, on a little-endian device.
            strides = tuple(2 * n for n in matrices.strides)
            matrices = View(
                given.block, UINT16, matrices.shape, strides, 2 * matrices.offset + 1, 0
            )
        return _panels(encoder, matrices, width, cell_rows, stored)

    def table(given: Operand) -> Any:
        """As [matrices or blocks, pitch]."""

        def make(encoder: Encoder, view: View) -> View:
            if task.name == "MatMulNBits":
                view = view.permuted((1, 0))
            else:
                view = reshaped(encoder, view, (view.size // columns, columns))
                view = view.broadcast((count, columns))
            rows = reshaped(encoder, view, (1, 1, *view.shape))
            return _panels(
                encoder, rows, pitch, view.shape[0], dtype if dtype.kind == "f" else view.dtype
            )

        return encoder.rearranged(given, ("table", count, columns, pitch), make)

    key = ("panels", weights.key, width, cell_rows, stored)
    panels = encoder.rearranged(weights.operand, key, in_panels)
    x_zero = inputs.get("a_zero", inputs.get("x_zero"))
    zeros = next((inputs[n] for n in ("b_zero", "filter_zero", "zeros") if n in inputs), None)
    words = task.attrs.get("block_size", 4) // 4
    arguments = (
        x.block,
        x.block if x_zero is None else with_padding(encoder, encoder.strided(x_zero), 0).block,
        panels,
        table(inputs["scales"]) if "scales" in inputs else panels,
        panels if zeros is None else table(zeros),
        (width, pitch, cells * cell_rows * pitch, words.bit_length() - 1),
        (_flip(x.dtype), x_zero is not None, _flip(stored), zeros is not None),
    )
    return Factors(macros, arguments)


def word_type(bits: int) -> DType:
    """What holds four levels."""
    return np.dtype(f"u{bits // 2}")


def _flip(dtype: DType) -> int:
    return 0x80 * (dtype.kind == "i")


def _format(encoder: Encoder, task: Task, weights: Operand) -> tuple[DType, dict[str, Any]]:
    if task.name == "MatMulNBits":
        word = word_type(bits := task.attrs["bits"])
        return word, {"WEIGHT": c_type(word), "BLOCK_WEIGHTS": 1, "BITS": bits}
    if weights.dtype.kind != "f":
        return weights.dtype, {"WEIGHT": "uchar", "BYTE_WEIGHTS": 1}
    encoding = encoder.encoding(weights) if weights.dtype == FLOAT32 else ""
    if weights.dtype == FLOAT16 or encoding == "float16":
        return FLOAT16, {"WEIGHT": "half", "HALF_WEIGHTS": 1}
    # Its halves are picked out by 32-bit offsets.
    if encoding == "bfloat16" and 2 * weights.size < MAX_ELEMENTS:
        return UINT16, {"WEIGHT": "ushort", "BFLOAT_WEIGHTS": 1}
    return weights.dtype, {"WEIGHT": "TYPE", "PLAIN_WEIGHTS": 1}


def _panels(encoder: Encoder, matrices: View, width: int, cell_rows: int, dtype: DType) -> View:
    """Each matrix cut into contiguous strips of `width` columns, with zeros where it has none."""
    count, cells, rows, columns = matrices.shape
    is_ready = (matrices.dtype, rows, columns + matrices.block.padding) == (dtype, cell_rows, width)
    if is_ready and matrices.is_whole:
        return matrices
    whole, rest = divmod(columns, width)
    stored = encoder.empty((count, ceil_div(columns, width), cells, cell_rows, width), dtype, 0)
    if rest or rows < cell_rows:
        fill(encoder, as_bits(stored), 0)
    next_matrix, *within, next_column = matrices.strides
    strides = (next_matrix, next_column * width, *within, next_column)
    for first, panels, filled in ((0, whole, width), (whole, 1, rest)):
        shape = (count, panels, cells, rows, filled)
        target = stored.restrided(shape, stored.strides, first * stored.strides[1])
        copy_into(encoder, target, matrices.restrided(shape, strides, first * strides[1]))
    return stored
