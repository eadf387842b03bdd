"""Convolutions and matrix products: where the channels of input and result lie in the weights."""

from dataclasses import dataclass

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import each_input
from kernelry.graph.ir import Node, Value
from kernelry.ops.epilogue import FUSED_KERNELS

# Each product, fused or not, and its unfused kernel.
PRODUCTS = {name: plain for plain, fused in FUSED_KERNELS.items() for name in (plain, fused)}
CONVOLUTIONS = frozenset(name for name, plain in PRODUCTS.items() if plain != "BatchMatMul")


def activation_of(node: Node) -> str:
    return str(node.attrs.get("activation", "linear")) if node.op in PRODUCTS else "linear"


def weights_of(node: Node) -> list[Value]:
    """The constant weights of a product, whether or not their layout is known."""
    if node.traits.kind != "product":
        return []
    if node.op in PRODUCTS:
        return [product.w] if (product := Product.of(node)) else []
    declared = {name: x for name, x in node.inputs.items() if name in node.traits.weights}
    return [value for value in each_input(declared) if value.is_constant]


@dataclass(frozen=True)
class Product:
    """A product of data with constant weights. `data` and `weights` name the node's inputs."""

    node: Node
    data: str
    weights: str

    @staticmethod
    def of(node: Node) -> "Product | None":
        if node.op in PRODUCTS:
            orders = [("x", "filter")] if node.op in CONVOLUTIONS else [("a", "b"), ("b", "a")]
            for data, weights in orders:
                if node.inputs[weights].is_constant and not node.inputs[data].is_constant:
                    return Product(node, data, weights)
        return None

    @property
    def x(self) -> Value:
        value: Value = self.node.inputs[self.data]
        return value

    @property
    def w(self) -> Value:
        value: Value = self.node.inputs[self.weights]
        return value

    @property
    def input_axis(self) -> int:
        """The axis of the data that meets the weights."""
        return 3 if self.data == "x" else self._depth_axis(self.data)

    @property
    def output_axis(self) -> int:
        """The axis of the result that comes from the weights."""
        return {"filter": 3, "b": 2, "a": 1}[self.weights]

    @property
    def summed_axes(self) -> tuple[int, ...]:
        """The axes of the weights that the product sums over."""
        if self.data == "x":
            return (0, 1) if self._depthwise else (0, 1, 2)
        return (self._depth_axis(self.weights),)

    def along_inputs(self, numbers: Array) -> Array:
        """One number for each input channel, laid out to broadcast against the weights."""
        if numbers.size == 1:
            return numbers.reshape(())
        if self.data != "x":
            return self._along(numbers, self._depth_axis(self.weights))
        groups = self.node.attrs.get("groups", 1)
        if groups == 1:
            return self._along(numbers, 2)
        return np.repeat(numbers.reshape(groups, -1).T, self.w.shape[3] // groups, axis=1)

    def along_outputs(self, numbers: Array) -> Array:
        """The same for output channels."""
        if numbers.size == 1:
            return numbers.reshape(())
        if self.data != "x":
            return self._along(numbers, 3 - self._depth_axis(self.weights))
        return numbers.reshape(self.w.shape[2:] if self._depthwise else -1)

    @property
    def _depthwise(self) -> bool:
        return PRODUCTS[self.node.op] == "DepthwiseConv2dNative"

    def _depth_axis(self, name: str) -> int:
        return 2 if (name == "a") != self.node.attrs[f"transpose_{name}"] else 1

    def _along(self, numbers: Array, axis: int) -> Array:
        return numbers.reshape(-1, *[1] * (len(self.w.shape) - 1 - axis))
