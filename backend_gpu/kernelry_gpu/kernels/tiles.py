"""Choosing the tile of a matrix product or a convolution, within the device's limits."""

from typing import NamedTuple

from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.epilogue import EPILOGUE_MACROS
from kernelry_gpu.layout import DType, ceil_div, round_up
from kernelry_gpu.limits import Tuning
from kernelry_gpu.sources import Source, source

# Rows and vectors of sums. The sums, a row of weights and one input must fit the registers:
# 32 where vectors have 16 lanes, and on other CPUs perhaps only 16.
_REGISTER_TILES = {16: ((6, 4), (8, 2)), 8: ((6, 2),), 4: ((6, 2),)}
# A work-group is `side` squared work-items, each with `span` squared sums. Largest first.
_LOCAL_TILES = ((16, 8), (16, 4), (8, 4), (4, 4))


class Tile(NamedTuple):
    """What one work-group computes."""

    source: Source
    rows: int
    columns: int
    lanes: int
    work_items: int


def choose_tile(encoder: Encoder, dtype: DType, count: int, rows: int, columns: int) -> Tile:
    """The tile for `count` results of `rows` by `columns`."""
    if not encoder.tuning.coarse:
        limits = encoder.tuning.limits
        for side, span in _LOCAL_TILES:
            edge, depth = side * span, 4 * side // span
            memory = depth * (2 * edge + 4) * dtype.itemsize
            if side * side > limits.work_group or memory > limits.local_memory:
                continue
            # The largest tile pays only if it is mostly full, and leaves no compute unit idle.
            groups = count * ceil_div(rows, edge) * ceil_div(columns, edge)
            starved = groups < 2 * limits.compute_units or 4 * min(rows, columns) < 3 * edge
            if span == 8 and (starved or dtype.itemsize > 4):
                continue
            macros = {"SIDE": side, "ROWS": span, "VECTORS": span // 4, "STEP": depth}
            macros |= EPILOGUE_MACROS
            program = source("epilogue", "tiling", "product_local", dtype=dtype, lanes=4, **macros)
            if encoder.runtime.programs.get(program).work_group >= side * side:
                return Tile(program, edge, edge, 4, side * side)
    return _register_tile(encoder.tuning, dtype, columns)


def _register_tile(tuning: Tuning, dtype: DType, columns: int) -> Tile:
    lanes = tuning.lanes * 4 // dtype.itemsize

    def cost(shape: tuple[int, int]) -> float:
        rows, vectors = shape
        # Multiply-adds on all columns, surplus ones too, and a little for the loads they need.
        return round_up(columns, vectors * lanes) * (1 + 1 / rows + 1 / vectors)

    rows, vectors = min(_REGISTER_TILES[tuning.lanes], key=cost)
    templates = ("epilogue", "tiling", "product_registers")
    program = source(
        *templates, dtype=dtype, lanes=lanes, ROWS=rows, VECTORS=vectors, **EPILOGUE_MACROS
    )
    return Tile(program, rows, vectors * lanes, lanes, 1)
