"""Choosing among a product's tiles by timing them, once for each device and shape."""

import time
from collections.abc import Callable, Sequence

from kernelry_cpu.runtime.code_cache import cached_object
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.tiles import Product, Tile
from kernelry_gpu.layout import power_of_two

# In multiply-adds. Below this a launch's own cost hides the choice, and above it the largest tile
# wins, and the timing would be felt.
_WORTH_TIMING = range(1 << 22, 1 << 32)
_MOST_ELEMENTS = 1 << 24
_ROUNDS, _LAUNCHES = 3, 4


def fastest(
    encoder: Encoder,
    tiles: Sequence[Tile],
    product: Product,
    trial: Callable[[Encoder, Product], Callable[[Tile], object]],
) -> Tile:
    """`trial` gives a function that launches a product of this shape on made-up data."""
    runtime, (matrices, rows, terms, columns, _) = encoder.runtime, product
    is_timed = matrices * rows * terms * columns in _WORTH_TIMING and not runtime.limits.is_cpu
    if len(tiles) == 1 or not is_timed or matrices * terms * (rows + columns) > _MOST_ELEMENTS:
        return tiles[0]

    def timed() -> bytes:
        run, seconds = trial(Encoder(runtime, encoder.tuning), product), [1e9] * len(tiles)
        # The first round builds the programs, and so never has the shortest time.
        for i in [*range(len(tiles))] * _ROUNDS:
            runtime.finish()
            start = time.perf_counter()
            for _ in range(_LAUNCHES):
                run(tiles[i])
            runtime.finish()
            seconds[i] = min(seconds[i], time.perf_counter() - start)
        return bytes([seconds.index(min(seconds))])

    # Lengths that are close share a winner.
    shape = power_of_two(matrices), power_of_two(rows), power_of_two(terms), power_of_two(columns)
    key = repr((runtime.limits, shape, [tile.macros for tile in tiles]))
    if key not in runtime.winners:
        runtime.winners[key] = cached_object(key, timed)[0]
    return tiles[runtime.winners[key]]
