"""Finding the windows that gain by sharing a step with the convolutions on either side of them."""

import math
from dataclasses import dataclass

from typing_extensions import override

from kernelry.graph import Node
from kernelry_cpu.kernels import chain
from kernelry_cpu.kernels.products.gemm import MAX_WINDOW_ROWS
from kernelry_cpu.kernels.products.product import Product
from kernelry_cpu.lowering import anchors, products, windows
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.regions.groups import Anchored, Group
from kernelry_cpu.lowering.support import CONVOLUTIONS
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.elements import FLOAT16

# In bytes. A smaller image stays in the cache anyway,
_LARGE_IMAGE = 384 << 10
# and more weights would not, though every line needs them all.
_MOST_WEIGHTS = 256 << 10
# Shorter lines use each weight too few times.
_SHORTEST_LINE = 24
# Fewer lines could not be shared evenly.
_LINES_A_THREAD = 4


@dataclass(eq=False)
class Chain(Group):
    before: Anchored | None
    window: Anchored
    after: Anchored | None

    @property
    @override
    def name(self) -> str:
        return (self.before or self.window).name


def with_chains(lowering: Lowering, groups: list[Group]) -> list[Group]:
    remaining, result = groups[::-1], list[Group]()
    while remaining:
        group = remaining.pop()
        if isinstance(group, Anchored) and _is_chainable_window(lowering, group):
            before = _before(lowering, result[-1], group.anchor) if result else None
            after = _after(lowering, group, remaining[-1]) if remaining else None
            if before:
                result.pop()
            if after:
                remaining.pop()
            if before or after:
                nodes = [node for each in (before, group, after) if each for node in each.nodes]
                group = Chain(nodes, before, group, after)
        result.append(group)
    return result


def _is_plain(group: Anchored) -> bool:
    """Whether its one step reads the anchor's input and writes the result, with no copy."""
    y = group.anchor.output
    is_empty = anchors.has_empty_input(group.anchor) or not y.spec.size
    return group.result.dtype == y.dtype != FLOAT16 and not is_empty


def _is_chainable_window(lowering: Lowering, group: Anchored) -> bool:
    lines = math.prod(group.anchor.output.shape[:2])
    enough = lines >= _LINES_A_THREAD * lowering.program.threads
    return windows.is_window(lowering, group.anchor) and _is_plain(group) and enough


def _is_one_product(lowering: Lowering, group: Anchored) -> bool:
    node = group.anchor
    return (
        node.op in CONVOLUTIONS
        and node.attrs["groups"] == 1
        and node.inputs["filter"].spec.nbytes <= _MOST_WEIGHTS
        and _is_plain(group)
        and products.is_in_one_part(lowering, node)
        and not products.winograd_choice(lowering, node)
    )


def _feeds(lowering: Lowering, group: Anchored, reader: Node) -> bool:
    """Whether the group's result is a large image that only `reader` reads."""
    image = group.result
    return (
        reader.inputs["x"] is image
        and lowering.graph.sole_consumer(image) is reader
        and image.shape == group.anchor.output.shape
        and image.spec.nbytes >= _LARGE_IMAGE
        and image.shape[2] >= _SHORTEST_LINE
    )


def _before(lowering: Lowering, group: Group, window: Node) -> Anchored | None:
    if not (isinstance(group, Anchored) and _is_one_product(lowering, group)):
        return None
    batch, height, width, channels = window.inputs["x"].shape
    reach = (windows.window_of(window)[0] - 1) * window.attrs["dilations"][0] + 1
    repeated = (lowering.program.threads - 1) * (reach - window.attrs["strides"][0])
    gains = 2 * reach <= height and repeated <= chain.MOST_REPEATED * batch * height
    fits = width <= MAX_WINDOW_ROWS or products.is_pointwise(group.anchor)
    same_channels = channels == window.output.shape[3]
    return group if gains and fits and same_channels and _feeds(lowering, group, window) else None


def _after(lowering: Lowering, window: Anchored, group: Group) -> Anchored | None:
    if not (isinstance(group, Anchored) and _is_one_product(lowering, group)):
        return None
    fits = products.is_pointwise(group.anchor) and _feeds(lowering, window, group.anchor)
    return group if fits else None


def lower(lowering: Lowering, group: Chain) -> View:
    """The images between the groups get buffers that no step uses, and so no memory."""

    def product(each: Anchored | None) -> Product | None:
        if each is None:
            return None
        destination = anchors.destination_of(lowering, each)
        lowering[each.result] = destination.out
        (only,) = products.conv2d_parts(lowering, each.anchor, destination)
        return only

    before, destination = product(group.before), anchors.destination_of(lowering, group.window)
    lowering[group.window.result] = destination.out
    slide = windows.slide_of(lowering, group.window.anchor, destination)
    busiest = chain.launch(lowering.program, before, slide, product(group.after))
    names = [each.name for each in (group.before, group.window, group.after) if each]
    lowering.program.steps[-1].name = names[busiest]
    return lowering[group.result]
