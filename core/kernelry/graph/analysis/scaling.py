"""Which scales commute with a node, and which are safe to move."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.dtypes import Array
from kernelry.engine.registry.ops import op_named
from kernelry.graph.analysis.axes import VIEWS, AxisMap
from kernelry.graph.analysis.operands import peak, varying_axes
from kernelry.graph.analysis.products import Product
from kernelry.graph.digits import are_powers_of_two, is_short
from kernelry.graph.ir import Graph, Node, Value

# float16 has too little range for this: its weights would underflow, and its sums overflow.
FOLDABLE_DTYPES = (dtypes.float32, dtypes.float64)
# A scale and a weight that are each within this factor of 1 have a product well inside float32.
REACH = 2.0**40


class Rounding(IntEnum):
    """What weights can take, from the least to the most."""

    NONE = 0  # powers of two
    SHORT = 1  # such as 3 or 2.5, but no reciprocal: 21 / 7 is 3, and 21 * (1 / 7) is not
    ANY = 2

    @staticmethod
    def of(product: Product, graph: Graph) -> "Rounding":
        if graph.may_round(product.node):
            return Rounding.ANY
        return Rounding.NONE if product.node.output in graph._before_jumps else Rounding.SHORT


@dataclass(frozen=True)
class Capacity:
    """The scales that can be absorbed at a value."""

    axes: frozenset[int]
    rounding: Rounding
    positive: bool = False
    nonzero: bool = False
    reach: float = REACH

    def accepts(self, scale: Array) -> bool:
        if not varying_axes(scale.shape) <= self.axes:
            return False
        needed = Rounding.SHORT if is_short(scale) else Rounding.ANY
        if self.rounding < needed and not are_powers_of_two(scale):
            return False
        magnitudes = np.abs(scale)
        return bool(
            _within(magnitudes.max(), self.reach)
            and (not self.positive or scale.min() > 0)
            and (not self.nonzero or magnitudes.min() >= 1 / self.reach)
        )

    def after(self, scale: Array) -> "Capacity":
        """What is left once `scale` is absorbed."""
        largest = float(np.abs(scale).max()) or 1.0
        return replace(self, reach=self.reach / max(largest, 1 / largest))

    def across(self, axes: AxisMap, positive: bool, nonzero: bool = False) -> "Capacity":
        """The capacity on the other side of a node, which may add conditions of its own."""
        positive, nonzero = self.positive or positive, self.nonzero or nonzero
        return replace(self, axes=axes.covered(self.axes), positive=positive, nonzero=nonzero)

    def shifted(self) -> "Capacity":
        """The capacity after a shift, which may cancel all but the last digits of an exact sum."""
        return self if self.rounding is Rounding.ANY else replace(self, rounding=Rounding.NONE)

    def __and__(self, other: "Capacity") -> "Capacity":
        return Capacity(
            self.axes & other.axes,
            min(self.rounding, other.rounding),
            self.positive or other.positive,
            self.nonzero or other.nonzero,
            min(self.reach, other.reach),
        )


@dataclass(frozen=True)
class Passage:
    """Scaling each of `operands`, and of the `constants` beside them, scales a node's result."""

    operands: list[Value]
    constants: list[Value]
    positive: bool


def passage_of(node: Node) -> Passage | None:
    if not is_foldable(node):
        return None
    operands, scaling = list(node.operands()), op_named(node.op).scaling
    if node.op == "Concat" or "jointly_linear" in node.traits.properties:
        scaling = "linear"
    elif "jointly_positive" in node.traits.properties:
        scaling = "positive"
    else:
        zero_pad = node.op == "PadV2" and node.attrs["constant_value"] == 0
        if zero_pad or node.op in (*VIEWS, "Slice"):
            scaling = "linear"
        if scaling is None or not operands:
            return None
        if node.op == "Multiply" and operands[0].is_constant:
            operands.reverse()
        elif operands[0] is not node.inputs.get(op_named(node.op).inputs[0].rstrip("?")):
            return None
        if operands[0] in operands[1:]:
            return None
        del operands[1:]
    fixed = [value for value in operands if value.is_constant]
    flowing = [value for value in operands if not value.is_constant]
    if not flowing or any(value.dtype is not node.output.dtype for value in operands):
        return None
    return Passage(flowing, fixed, scaling == "positive")


def is_foldable(node: Node) -> bool:
    """Whether `node` gives one result, which scales may pass through."""
    one = len(node.outputs) == 1
    return one and node.output.dtype in FOLDABLE_DTYPES and 0 not in node.output.shape


def absorbing_product(node: Node) -> Product | None:
    """`node` as a product whose weights can take any scale within `REACH`."""
    product = Product.of(node)
    if product is None or not is_foldable(node) or 0 in product.x.shape:
        return None
    return product if _within(peak(product.w), REACH) else None


def can_rescale(values: list[Value]) -> bool:
    """Whether these are constants that no scale within `REACH` makes overflow."""
    return all(peak(value) <= REACH for value in values)


def _within(largest: float, reach: float) -> bool:
    # Only the largest counts: trained batch norms have channels that are all but switched off.
    return largest == 0 or 1 / reach <= largest <= reach
