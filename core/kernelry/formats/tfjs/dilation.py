"""TensorFlow's old spelling of a dilated convolution: space to batch, convolve, batch to space."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from kernelry.engine.data.tensor import Tensor
from kernelry.formats.tfjs.importers import transformation
from kernelry.formats.tfjs.importers.convolution import CONVOLUTIONS
from kernelry.formats.tfjs.importers.operands import ints, number, pairs
from kernelry.formats.tfjs.nodes import FileNode
from kernelry.formats.tfjs.registry import IMPORTERS, attributes_of
from kernelry.ops.manipulation import expand_dims, squeeze

_PLAIN = {"padding": "VALID", "data_format": "NHWC", "strides": (1,) * 4, "dilations": (1,) * 4}
_NONE = FileNode("", "")


def dilated_convolution(
    last: FileNode, nodes: Mapping[str, FileNode]
) -> tuple[tuple[str, ...], Callable[..., Tensor]] | None:
    """The inputs and the function of one step for the whole pattern, if `last` ends one."""

    def source(node: FileNode) -> FileNode:
        return nodes.get(node.inputs[0], _NONE) if node.inputs else _NONE

    if last.op != "BatchToSpaceND" or len(last.inputs) != 3:
        return None
    # A signal is made an image for the convolution alone.
    squeezed = source(last).op == "Squeeze"
    middle = source(source(last)) if squeezed else source(last)
    expansion = source(middle) if squeezed else _NONE
    first = source(expansion if squeezed else middle)
    if middle.op not in CONVOLUTIONS or first.op != "SpaceToBatchND" or len(first.inputs) != 3:
        return None
    attrs = attributes_of(middle)
    if any((attrs.get(name) or plain) != plain for name, plain in _PLAIN.items()):
        return None
    if squeezed and (expansion.op != "ExpandDims" or len(expansion.inputs) != 2):
        return None
    convolve = partial(IMPORTERS[middle.op].function, **attrs)
    restore = partial(transformation.squeezed, **attributes_of(source(last))) if squeezed else None
    inputs = (*first.inputs, *last.inputs[1:], expansion.inputs[1] if squeezed else "")
    return (*inputs, *middle.inputs[1:]), partial(_convolve, convolve, restore)


def _convolve(
    convolve: Callable[..., Tensor],
    restore: Callable[[Tensor], Tensor] | None,
    x: Tensor,
    block: Tensor,
    paddings: Tensor,
    last_block: Tensor,
    crops: Tensor,
    new_axis: Tensor | None,
    *weights: Tensor,
) -> Tensor:
    dilations, before, after = ints(block), pairs(paddings), pairs(crops)
    axis = None if new_axis is None else int(number(new_axis)) % (x.ndim + 1)
    fits = (
        dilations == ints(last_block)
        and (x.ndim, len(dilations), axis) in ((4, 2, None), (3, 1, 1), (3, 1, 2))
        and all(each.shape[-1:] == (each.size,) for each in weights[1:])
    )
    if not fits:
        y = transformation.space_to_batch(x, block, paddings)
        y = convolve(y if axis is None else expand_dims(y, axis), *weights)
        return transformation.batch_to_space(restore(y) if restore else y, last_block, crops)
    if axis is not None:
        x = expand_dims(x, axis)
        dilations.insert(axis - 1, 1)
        before.insert(axis - 1, (0, 0))
        after.insert(axis - 1, (0, 0))
    # What is cropped need not be padded and computed first.
    net = [p - c for both in zip(before, after, strict=True) for p, c in zip(*both, strict=True)]
    geometry: dict[str, Any] = {
        "padding": "EXPLICIT",
        "explicit_paddings": (0, 0, *(max(n, 0) for n in net), 0, 0),
        "dilations": (1, *dilations, 1),
    }
    y = convolve(x, *weights, **geometry)
    if min(net) < 0:
        rest = [max(-n, 0) for n in net]
        y = transformation.cropped(y, [(rest[0], rest[1]), (rest[2], rest[3])])
    return y if axis is None else squeeze(y, axis)
