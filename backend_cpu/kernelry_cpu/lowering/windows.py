"""Pooling, and the convolutions that keep each channel in its lane."""

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.epilogue import Destination
from kernelry_cpu.kernels.windows import LARGEST_GROUP, Combine, Slide
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.products import bias_of
from kernelry_cpu.lowering.support import CONVOLUTIONS, DEPTHWISE, POOLS
from kernelry_cpu.program.views import Shape

_COMBINE: dict[str, Combine] = {"MaxPool": "max", "AvgPool": "mean"}


def is_window(lowering: Lowering, node: Node) -> bool:
    """A convolution is one if its groups keep their size, and a vector holds whole ones."""
    if node.op not in CONVOLUTIONS:
        return node.op in DEPTHWISE or node.op in POOLS
    (depth, outputs), groups = node.inputs["filter"].shape[2:], node.attrs["groups"]
    lanes = lowering.program.target.lanes_for(node.output.dtype.itemsize)
    fits = 0 < depth <= LARGEST_GROUP and lanes % depth == 0
    return bool(groups > 1 and outputs == groups * depth and fits)


def window_of(node: Node) -> Shape:
    return tuple(node.attrs["window"] if node.op in POOLS else node.inputs["filter"].shape[:2])


def slide_of(lowering: Lowering, node: Node, destination: Destination) -> Slide:
    program, x, attrs = lowering.program, lowering.widened(node.inputs["x"]), node.attrs
    if (multiplier := node.output.shape[3] // x.shape[3]) > 1:
        repeated = x.strided((*x.shape, multiplier), (*x.strides, 0))
        x = elementwise.reshaped(program, repeated, (*x.shape[:3], x.shape[3] * multiplier))
    weights = []
    if filter := node.inputs.get("filter"):
        weights = [elementwise.dense(program, lowering.widened(filter)), bias_of(lowering, node)]
    return Slide(
        combine=_COMBINE.get(node.op, "weighted"),
        x=elementwise.dense(program, x),
        shape=node.output.shape,
        window=window_of(node),
        strides=attrs["strides"],
        dilations=attrs["dilations"],
        padding=tuple(before for before, _ in attrs["padding"]),
        destination=destination,
        weights=tuple(weights),
        group=node.inputs["filter"].shape[2] if node.op in CONVOLUTIONS else 1,
    )
