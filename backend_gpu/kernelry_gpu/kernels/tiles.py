"""The tiles that suit a product's shape and a device's limits. This asks nothing of a driver.

On 132 compute units:

    4096 x 4096 x 4096    128 by 128                 1,024 work-groups
    128 x 384 x 384       16 by 16, in 8 slices        192
    49 x 4608 x 512       16 by 16, in 2 parts         256
    1 x 2048 x 1000       1 by 16, in 3 parts          189
"""

from collections.abc import Iterator
from typing import NamedTuple

from kernelry_gpu.kernels.parts import part_length
from kernelry_gpu.layout import DType, ceil_div, power_of_two, round_up
from kernelry_gpu.limits import Limits, Tuning

# Rows and vectors of sums. The sums, a row of weights and one input must fit the registers:
# 32 where vectors have 16 lanes, and on other CPUs perhaps only 16.
_REGISTER_TILES = {16: ((6, 4), (8, 2)), 8: ((6, 2),), 4: ((6, 2),)}
# A work-group is `slices` times `side` squared work-items, each with `span` squared sums. Of those
# with one edge, the first that fits the device is taken.
_LOCAL_TILES = ((16, 8, 1), (16, 4, 1), (8, 4, 4), (8, 4, 1), (4, 4, 8), (4, 4, 4), (4, 4, 1))
_FEW_ROWS = 8
# A shorter sum does not repay the second launch that parts take, if a smaller tile needs none.
_DEEP = 1024


class Product(NamedTuple):
    """`matrices` results of `rows` by `columns`."""

    matrices: int
    rows: int
    terms: int
    columns: int
    has_window: bool = False


class Tile(NamedTuple):
    """What one work-group computes, and of how many terms."""

    kernel: str
    macros: tuple[tuple[str, int], ...]
    rows: int
    columns: int
    lanes: int
    work_items: int
    part_length: int = 0

    def parts(self, product: Product) -> int:
        return max(ceil_div(product.terms, self.part_length), 1)

    def needed(self, product: Product) -> int:
        down, across = ceil_div(product.rows, self.rows), ceil_div(product.columns, self.columns)
        return product.matrices * down * across

    def work_groups(self, product: Product) -> int:
        return self.needed(product) * self.parts(product)


def candidates(tuning: Tuning, dtype: DType, product: Product) -> list[Tile]:
    """The likeliest first. Each has a work-group for every compute unit, if the size allows."""
    limits, units = tuning.limits, tuning.limits.compute_units
    tiles = [] if tuning.coarse else [*_local_tiles(limits, dtype)]
    if not tiles:
        return [_in_parts(_register_tile(tuning, dtype, product), product, units, 1)]
    if product.rows <= _FEW_ROWS and not product.has_window:
        return [_few_rows(limits, dtype, product)]

    def is_mostly_full(tile: Tile) -> bool:
        covered = round_up(product.rows, tile.rows) * round_up(product.columns, tile.columns)
        return 10 * product.rows * product.columns >= 7 * covered

    tiles = [*filter(is_mostly_full, tiles[:-1]), tiles[-1]]
    # The largest tile has so many registers that a compute unit needs two to hide its waits.
    fills = [tile.needed(product) >= units * (1 + (tile.rows > 64)) for tile in tiles]
    best = fills.index(True) if any(fills) else len(tiles) - 1
    others = [i for i in (best - 1, best + 1) if 0 <= i < len(tiles)]
    others = [i for i in others if tiles[i].needed(product) >= units or product.terms >= _DEEP]
    first, *rest = (
        _in_parts(tiles[i], product, units, dict(tiles[i].macros)["SLICES"])
        for i in (best, *others)
    )
    return [first, *(tile for tile in rest if tile.work_groups(product) >= units)]


def _in_parts(tile: Tile, product: Product, units: int, chains: int, least: int = 128) -> Tile:
    wanted = ceil_div(units, tile.needed(product))
    return tile._replace(part_length=part_length(product.terms, chains, wanted, least))


def _local_tiles(limits: Limits, dtype: DType) -> Iterator[Tile]:
    edges = set()
    for side, span, slices in _LOCAL_TILES:
        edge, items = side * span, side * side * slices
        memory = 2 * (4 * items // edge) * (2 * edge + 4) * dtype.itemsize
        fits = items <= limits.work_group and memory <= limits.local_memory
        if fits and edge not in edges and (span == 4 or dtype.itemsize == 4):
            edges.add(edge)
            macros = ("SIDE", side), ("ROWS", span), ("VECTORS", span // 4), ("SLICES", slices)
            yield Tile("product_local", macros, edge, edge, 4, items)


def _few_rows(limits: Limits, dtype: DType, product: Product) -> Tile:
    most = min(256, limits.work_group, limits.local_memory // (4 * dtype.itemsize))
    items, rows = power_of_two(most + 1) // 2, 1 if product.rows == 1 else 4
    is_wide = product.matrices * product.columns >= 128 * 2 * limits.compute_units
    across = min(32 if is_wide and product.columns >= 96 else 4, items)
    macros = ("GROUP", items), ("ROWS", rows), ("ACROSS", across)
    tile = Tile("product_few_rows", macros, rows, 4 * across, 4, items)
    return _in_parts(tile, product, limits.compute_units, items // across, least=512)


def _register_tile(tuning: Tuning, dtype: DType, product: Product) -> Tile:
    lanes = tuning.lanes * 4 // dtype.itemsize

    def cost(shape: tuple[int, int]) -> float:
        rows, vectors = shape
        # Multiply-adds on all columns, surplus ones too, and a little for the loads they need.
        return round_up(product.columns, vectors * lanes) * (1 + 1 / rows + 1 / vectors)

    rows, vectors = min(_REGISTER_TILES[tuning.lanes], key=cost)
    # A tile that is mostly padding matters only if the weights are large, and costs a build.
    if product.matrices * product.terms * max(product.columns, 16) >= 1 << 16:
        lanes, vectors = (4, 1) if product.columns <= 4 else (lanes, vectors)
        rows = 1 if product.rows <= 2 else rows
    macros = ("ROWS", rows), ("VECTORS", vectors)
    return Tile("product_registers", macros, rows, vectors * lanes, lanes, 1)
