"""Moving elements between the lanes of vectors, and between lanes and scattered addresses."""

from collections.abc import Sequence

from kernelry_cpu.simd import storage
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.vectors import Vec


def gathered(addresses: Sequence[Pointer]) -> Vec:
    """One element for each lane. Gather instructions are no faster, where they exist."""
    vector = addresses[0].raw().broadcast()
    for lane, address in enumerate(addresses[1:], 1):
        vector = vector.derived(f"insertelement {vector}, {address.scalar()}, i32 {lane}")
    return storage.decoded(vector, addresses[0].dtype)


def scatter(vector: Vec, addresses: Sequence[Pointer]) -> None:
    raw = storage.encoded(vector, addresses[0].dtype)
    for lane, address in enumerate(addresses):
        address.store_lane(raw, lane)


def transposed(vectors: Sequence[Vec], rows: int) -> list[Vec]:
    """The vectors hold a matrix of so many rows. The result holds it column by column."""
    lanes = vectors[0].f.lanes
    if rows == len(vectors) == lanes:
        return _square_transposed(list(vectors))
    size = len(vectors) * lanes
    order = [i % rows * (size // rows) + i // rows for i in range(size)]
    return [_picked(vectors, order[start : start + lanes]) for start in range(0, size, lanes)]


def summed_pair(a: Vec, b: Vec, count: int) -> Vec:
    """Each holds `count` sums, spread over as many groups of lanes. The result holds all of them.

    So a tree of these sums as many vectors as there are lanes, in fewer steps than one by one.
    """
    group = a.f.lanes // count
    firsts = [start + i for start in range(0, 2 * a.f.lanes, group) for i in range(group // 2)]
    return a.shuffled(b, firsts) + a.shuffled(b, [lane + group // 2 for lane in firsts])


def _square_transposed(rows: list[Vec]) -> list[Vec]:
    """Swap the quarters off the diagonal, then those of each quarter, and so on."""
    lanes, half = len(rows), len(rows) // 2
    while half:
        low = [lanes + i - half if i & half else i for i in range(lanes)]
        for r in (r for r in range(lanes) if not r & half):
            a, b = rows[r], rows[r + half]
            rows[r], rows[r + half] = a.shuffled(b, low), a.shuffled(b, [i + half for i in low])
        half //= 2
    return rows


def _picked(vectors: Sequence[Vec], positions: Sequence[int]) -> Vec:
    """The elements at `positions` of the vectors laid end to end."""
    lanes = len(positions)
    result, order = vectors[0], [position % lanes for position in positions]
    for number, vector in enumerate(vectors[1:], 1):
        for lane, position in enumerate(positions):
            if position // lanes == number:
                order[lane] = lanes + position % lanes
        result, order = result.shuffled(vector, order), list(range(lanes))
    return result
