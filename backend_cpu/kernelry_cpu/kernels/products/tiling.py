"""Choosing the tile and the cache blocks of a product. Sizes are in bytes."""

from functools import lru_cache

from kernelry_cpu.kernels.products.gemm import FEW_ROWS
from kernelry_cpu.program.jobs import ceil_div, even_share
from kernelry_cpu.program.lengths import Length, hint, is_free
from kernelry_cpu.simd.elements import DType
from kernelry_cpu.simd.targets import Target, Tile

# The second-level cache holds one panel of this size while the next arrives.
_LARGEST_PANEL = 320 << 10
# A panel of this size stays in the first-level cache.
_SMALL_PANEL = 16 << 10


def choose_tile(
    target: Target, dtype: DType, rows: Length, columns: Length, decodes: bool = False
) -> Tile:
    """The width depends on the columns alone, so that all input shapes share packed weights."""
    tallest = _tallest_tile(target, target.lanes_for(dtype.itemsize), hint(columns), decodes)
    # Few heights, since each is compiled.
    return Tile(FEW_ROWS, tallest.vectors) if not is_free(rows) and rows <= FEW_ROWS else tallest


@lru_cache(maxsize=1024)
def _tallest_tile(target: Target, lanes: int, columns: int, decodes: bool) -> Tile:
    def time(tile: Tile) -> float:
        # Loads slow the multiply-adds a little, or else set the pace themselves.
        loads = tile.rows + tile.vectors
        step = max(tile.rows * tile.vectors + loads / 16, loads * 1.1)
        # To decode a vector of narrow weights takes a multiply-add's turn, and a spare register.
        step += tile.vectors * (decodes and target.registers < 32)
        return ceil_div(columns, tile.vectors * lanes) * step / tile.rows

    return min(target.tiles, key=time)


def lead_for(target: Target, panel_bytes: Length) -> int:
    return target.panel_lead if hint(panel_bytes) > _SMALL_PANEL else 0


def part_depth(
    target: Target, dtype: DType, columns: Length, taps: Length, depth: Length
) -> Length:
    """Parts of this depth (BLIS's KC) have panels that fit the cache, and accurate sums."""
    lanes = target.lanes_for(dtype.itemsize)
    width = _tallest_tile(target, lanes, hint(columns), False).vectors * lanes
    most = _LARGEST_PANEL // (taps * width * dtype.itemsize)
    return depth if depth <= most else even_share(depth, most, lanes)


def has_few_columns(lanes: int, depth: Length, columns: Length) -> bool:
    """Whether vectors along a tap's depth waste less than vectors along the columns."""
    return not is_free(columns) and columns * (ceil_div(hint(depth), lanes) + 4) < hint(depth)
