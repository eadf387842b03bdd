"""Finding the windows that gain by sharing a step with the convolutions on either side of them."""

import math
from typing import NamedTuple

from kernelry.graph import Node, Region
from kernelry_cpu.kernels import chain
from kernelry_cpu.kernels.products.gemm import MAX_WINDOW_ROWS
from kernelry_cpu.kernels.products.product import Product
from kernelry_cpu.lowering import anchors, products, windows
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.support import CONVOLUTIONS
from kernelry_cpu.program.lengths import hint
from kernelry_cpu.simd.elements import FLOAT16

# In bytes. A smaller image stays in the cache anyway,
_LARGE_IMAGE = 384 << 10
# and more weights would not, though every line needs them all.
_MOST_WEIGHTS = 256 << 10
# Shorter lines use each weight too few times.
_SHORTEST_LINE = 24
# Fewer lines could not be shared evenly.
_LINES_A_THREAD = 4


class Chain(NamedTuple):
    before: Region | None
    window: Region
    after: Region | None


def with_chains(lowering: Lowering, regions: list[Region]) -> list[Region | Chain]:
    remaining, result = regions[::-1], list[Region | Chain]()
    while remaining:
        region, before, after = remaining.pop(), None, None
        if region.kind == "anchored" and _is_chainable_window(lowering, region):
            if result and isinstance(last := result[-1], Region):
                before = _before(lowering, last, region.main)
            after = _after(lowering, region, remaining[-1]) if remaining else None
        if before:
            result.pop()
        if after:
            remaining.pop()
        result.append(Chain(before, region, after) if before or after else region)
    return result


def _is_plain(region: Region) -> bool:
    """Whether its one step reads the anchor's input and writes the result, with no copy."""
    y = region.main.output
    is_empty = anchors.has_empty_input(region.main) or not y.spec.size
    return region.result.dtype == y.dtype != FLOAT16 and not is_empty


def _is_chainable_window(lowering: Lowering, region: Region) -> bool:
    lines = hint(math.prod(region.main.output.shape[:2]))
    enough = lines >= _LINES_A_THREAD * lowering.program.threads
    return windows.is_window(lowering, region.main) and _is_plain(region) and enough


def _is_one_product(lowering: Lowering, region: Region) -> bool:
    node = region.main
    return (
        node.op in CONVOLUTIONS
        and node.attrs["groups"] == 1
        and node.inputs["filter"].spec.nbytes <= _MOST_WEIGHTS
        and _is_plain(region)
        and products.is_in_one_part(lowering, node)
        and not products.winograd_choice(lowering, node)
    )


def _feeds(lowering: Lowering, region: Region, reader: Node) -> bool:
    """Whether the region's result is a large image that only `reader` reads."""
    image = region.result
    return (
        reader.inputs["x"] is image
        and lowering.graph.sole_consumer(image) is reader
        and image.shape == region.main.output.shape
        and hint(image.spec.nbytes) >= _LARGE_IMAGE
        and hint(image.shape[2]) >= _SHORTEST_LINE
    )


def _before(lowering: Lowering, region: Region, window: Node) -> Region | None:
    if not (region.kind == "anchored" and _is_one_product(lowering, region)):
        return None
    batch, height, width, channels = window.inputs["x"].shape
    reach = (windows.window_of(window)[0] - 1) * window.attrs["dilations"][0] + 1
    repeated = (lowering.program.threads - 1) * (reach - window.attrs["strides"][0])
    gains = 2 * reach <= hint(height) and repeated <= chain.MOST_REPEATED * hint(batch * height)
    if not (gains and channels == window.output.shape[3] and _feeds(lowering, region, window)):
        return None
    return region if products.is_pointwise(region.main) or width <= MAX_WINDOW_ROWS else None


def _after(lowering: Lowering, window: Region, region: Region) -> Region | None:
    if not (region.kind == "anchored" and _is_one_product(lowering, region)):
        return None
    fits = products.is_pointwise(region.main) and _feeds(lowering, window, region.main)
    return region if fits else None


def lower(lowering: Lowering, regions: Chain) -> None:
    """The images between the regions get buffers that no step uses, and so no memory."""

    def product(each: Region | None) -> Product | None:
        if each is None:
            return None
        destination = anchors.destination_of(lowering, each)
        lowering[each.result] = destination.out
        (only,) = products.conv2d_parts(lowering, each.main, destination)
        return only

    first = len(lowering.program.steps)
    before = product(regions.before)
    destination = anchors.destination_of(lowering, regions.window)
    lowering[regions.window.result] = destination.out
    slide = windows.slide_of(lowering, regions.window.main, destination)
    busiest = chain.launch(lowering.program, before, slide, product(regions.after))
    names = [each.main.op for each in regions if each]
    lowering.program.steps[-1].name = names[busiest]
    lowering.name_steps(first, names[0])
