"""The levels behind a float value: a Dequantize, and then nodes that only move or pick elements."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernelry.engine.data.dtypes import Array, float32, int8
from kernelry.engine.data.spec import Shape, Spec
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.routing import forward_chain
from kernelry.engine.registry.backends import current_device
from kernelry.engine.registry.kernels import kernels_for
from kernelry.engine.registry.ops import op_named
from kernelry.graph.analysis.operands import small_constant
from kernelry.graph.analysis.products import PRODUCTS
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Rewriter
from kernelry.graph.spellings.views import MOVES, View
from kernelry.graph.support import can_compile, has_hook
from kernelry.ops.quantized.integer_matmul import INTEGER_MATMUL
from kernelry.ops.quantized.levels import DEQUANTIZE
from kernelry.ops.quantized.products import (
    QUANTIZED_CONV,
    QUANTIZED_DEPTHWISE,
    QUANTIZED_MATMUL,
    QuantizedProduct,
)

PICKS = (*MOVES, "Slice", "GatherV2", "MaxPool")
# Beyond these, scales and their products leave float32's normal range.
_LEAST_SCALE, _MOST_SCALE = 2.0**-60, 2.0**30
_MATRICES: dict[str, Spec] = dict.fromkeys(("a", "b"), Spec((1, 16, 16), int8))
_BYTE_PRODUCTS: dict[str, dict[str, Spec]] = {
    INTEGER_MATMUL: _MATRICES,
    QUANTIZED_MATMUL: _MATRICES,
    QUANTIZED_CONV: dict.fromkeys(("x", "filter"), Spec((1, 1, 16, 16), int8)),
    QUANTIZED_DEPTHWISE: {"x": Spec((1, 8, 8, 16), int8), "filter": Spec((3, 3, 16, 1), int8)},
}


class Levels(NamedTuple):
    dequantize: Node
    moves: tuple[Node, ...]

    @property
    def source(self) -> Value:
        value: Value = self.dequantize.inputs["x"]
        return value

    @property
    def parameters(self) -> tuple[Value, Value]:
        """The scale and the zero point."""
        return self.dequantize.inputs["scale"], self.dequantize.inputs["zero"]

    def made(self, new: Rewriter) -> Tensor:
        y = new[self.source]
        for node in self.moves:
            y = new.repeat(node, x=y)
        return y

    def spread(self, parameter: Value, shape: Shape, order: Sequence[int]) -> View | None:
        """A parameter for each element of the value, seen in `shape` and transposed by `order`."""
        view = View.whole(parameter).broadcast(parameter.shape, self.source.shape)
        for node in self.moves:
            view = view.after(node) if view and node.op in MOVES else None
        return view and view.transposed(shape, order)


def levels_of(graph: Graph, value: Value, through: tuple[str, ...] = MOVES) -> Levels | None:
    moves: list[Node] = []
    while (node := graph.producer(value)) and node.op in through:
        moves.insert(0, node)
        value = node.inputs["x"]
    if node is None or node.op is not DEQUANTIZE or node.inputs["x"].shape != value.shape:
        return None
    return Levels(node, tuple(moves))


def plain_scales(value: Value) -> Array | None:
    """Constant float32 scales that are positive, and of a size at which nothing is lost."""
    scales = small_constant(value) if value.dtype == float32 else None
    is_plain = scales is not None and ((scales > _LEAST_SCALE) & (scales < _MOST_SCALE)).all()
    return scales if is_plain else None


def scalar_parameters(node: Node) -> tuple[np.float32, Array] | None:
    """The scale and zero point of a Quantize or a Dequantize, if each is one plain constant."""
    scale, zero = plain_scales(node.inputs["scale"]), small_constant(node.inputs["zero"])
    if scale is None or zero is None or (scale.size, zero.size) != (1, 1):
        return None
    return scale.flat[0], zero.reshape(())


def may_overflow(op: QuantizedProduct, node: Node) -> bool:
    """Whether the sums of a product, float or quantized, could pass int32 with a bias."""
    w, channels = node.inputs[op.weights], max(node.output.shape[-1], 1)
    terms = w.shape[1 + node.attrs["transpose_b"]] if op.data == "a" else w.size // channels
    return bool(terms > (1 << 30) // 255**2)


def prefers(probes: dict[str, dict[str, Spec]]) -> bool:
    """Whether products go to a backend that takes one of these calls, by their kernels' names.

    One that multiplies floats instead does best with those. One that does neither forwards them.
    """
    for device in (current_device(), *forward_chain(current_device())):
        if any(_is_taken(device, *probe) for probe in probes.items()):
            return True
        if has_hook(device) or any(kernels_for(name, device.name) for name in PRODUCTS):
            break
    return False


def _is_taken(device: Device, name: str, inputs: dict[str, Spec]) -> bool:
    op = op_named(name)
    values = {
        key: Value(x, Storage(x, np.ones(x.shape, x.dtype)) if key in op.traits.weights else None)
        for key, x in inputs.items()
    }
    node = Node(op.name, values, op.attrs, tuple(map(Value, op.output_specs(inputs, op.attrs))))
    return bool(kernels_for(name, device.name)) or can_compile(node, device)


def computes_levels() -> bool:
    return prefers(_BYTE_PRODUCTS)
