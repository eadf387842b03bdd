"""Writing a graph's nodes as the lines of a formula.

A line of float16 rounds its result, so an op is split into lines where eager code rounds.
"""

import math
from collections.abc import Iterable

import numpy as np

from kernelry.graph import ACTIVATIONS, Node, Value
from kernelry_cpu.kernels.formula import ANCHOR, Reference
from kernelry_cpu.lowering import peepholes
from kernelry_cpu.lowering.expression import Expression
from kernelry_cpu.lowering.support import NORMS, REDUCING, accumulator_of, op_of
from kernelry_cpu.simd.elements import FLOAT16, FLOAT32, FLOAT64, INT32, DType, in_registers

# A batch norm's parameters are read on the host only up to this size.
_MOST_READ = 1 << 14


class Translation:
    """If it `rounds_freely`, a division by a constant may become a multiplication."""

    def __init__(self, bakes: bool, rounds_freely: bool = False) -> None:
        self._rounds_freely = rounds_freely
        self._expression = Expression(bakes)
        self._known: dict[Value, Reference] = {}
        # For levels that are made here: their zero point, and the floats that count from it.
        self._steps: dict[Value, tuple[Value, Reference]] = {}

    def anchor(self, node: Node, is_empty: bool) -> None:
        """The result of a kernel that adds its own bias, and its activation."""
        dtype, activation = accumulator_of(node), node.attrs.get("activation", "linear")
        y = self._read(node.inputs.get("bias", 0), dtype) if is_empty else ANCHOR
        if multiplier := node.inputs.get("multiplier"):
            y = self._apply(
                "Multiply", FLOAT32, self._as(FLOAT32, y), self._read(multiplier, FLOAT32)
            )
            y = self._saturated(
                y, node, node.inputs["y_zero"], node.attrs["low"], node.attrs["high"]
            )
        if (op := ACTIVATIONS[activation]) in ("Prelu", "LeakyRelu"):
            slopes = node.inputs.get("prelu_weights", node.attrs["leakyrelu_alpha"])
            y = self._apply("Prelu", dtype, y, self._read(slopes, dtype))
        elif op:
            y = self._apply(op, dtype, y)
        self._known[node.output] = self._narrowed(y, node)

    def product_with_bias(self, node: Node) -> None:
        """The result of a kernel that leaves its bias to the formula."""
        bias, dtype = node.inputs.get("bias"), node.output.dtype
        y = self._apply("Add", dtype, ANCHOR, self._read(bias, dtype)) if bias else ANCHOR
        self._known[node.output] = y

    def finished(self, nodes: Iterable[Node], result: Value) -> Expression:
        """With the lines of `nodes` too."""
        for node in nodes:
            self._known[node.output] = self._translated(node)
        self._expression.result = self._read(result, result.dtype)
        self._expression.prune()
        return self._expression

    def _translated(self, node: Node) -> Reference:
        op, dtype = op_of(node), node.output.dtype
        if op == "FusedBatchNorm":
            return self._narrowed(self._batch_norm(node), node)
        if op in NORMS:
            return self._narrowed(self._norm(node), node)
        if op == "Quantize":
            return self._quantized(node)
        if op == "Dequantize":
            return self._narrowed(self._dequantized(node), node)
        reads = [self._read(value, dtype) for value in node.inputs.values()]
        if op == "Gelu":
            return self._apply("TanhGelu" if node.attrs["approximate"] else op, dtype, *reads)
        if op == "Reshape" or (op == "Cast" and node.inputs["x"].dtype == dtype):
            return reads[0]
        if op == "RealDiv" and self._rounds_freely:
            return peepholes.quotient(self._expression, dtype, *reads)
        if op == "SquaredDifference" and dtype == FLOAT16:
            return self._apply("Square", dtype, self._apply("Sub", dtype, *reads))
        if op == "NextAfter" and dtype == FLOAT16:
            op = "NextHalfAfter"
        numbers = () if op in REDUCING or op == "Cast" else node.attrs.values()
        given = next(node.operands()).dtype
        return self._apply(op, dtype, *reads, *(self._read(number, given) for number in numbers))

    def _batch_norm(self, node: Node) -> Reference:
        """The optimizer makes one of a plain scale and shift, so that form is kept cheap."""
        inputs, epsilon, dtype = node.inputs, node.attrs["epsilon"], in_registers(node.output.dtype)

        def line(op: str, y: Reference, operand: Value | float) -> Reference:
            return self._apply(op, dtype, y, self._read(operand, dtype))

        y, factor = self._read(inputs["x"], dtype), self._read(inputs.get("scale", 1.0), dtype)
        if not _is_all(inputs["mean"], 0):
            y = line("Sub", y, inputs["mean"])
        if epsilon or not _is_all(inputs["variance"], 1):
            variance = line("Add", self._read(inputs["variance"], dtype), epsilon)
            factor = self._apply("RealDiv", dtype, factor, self._apply("Sqrt", dtype, variance))
        y = self._apply("Multiply", dtype, y, factor)
        return line("Add", y, inputs["offset"]) if "offset" in inputs else y

    def _norm(self, node: Node) -> Reference:
        """Its means run along the last axis, so only the kernel of rows can take these lines."""
        dtype = in_registers(node.output.dtype)

        def line(op: str, *reads: Reference) -> Reference:
            return self._apply(op, dtype, *reads)

        y = self._read(node.inputs["x"], dtype)
        if op_of(node) == "LayerNorm":
            y = line("Sub", y, line("Mean", y))
        epsilon = self._read(node.attrs["epsilon"], dtype)
        deviation = line("Sqrt", line("Add", line("Mean", line("Square", y)), epsilon))
        y = line("Multiply", y, line("RealDiv", self._read(1.0, dtype), deviation))
        for name, op in (("scale", "Multiply"), ("offset", "Add")):
            if name in node.inputs:
                y = line(op, y, self._read(node.inputs[name], dtype))
        return y

    def _quantized(self, node: Node) -> Reference:
        x, scale, zero = node.inputs.values()
        y = self._apply("RealDiv", x.dtype, self._read(x, x.dtype), self._read(scale, x.dtype))
        if x.dtype == FLOAT64:
            y = self._as(FLOAT32, self._apply("Round", FLOAT64, y))
        return self._saturated(y, node, zero)

    def _saturated(
        self, y: Reference, node: Node, zero: Value, low: float = -math.inf, high: float = math.inf
    ) -> Reference:
        """Clipping comes first, so that rounding need only work for small numbers."""
        dtype, number = node.output.dtype, _number(zero)
        ends = np.clip([low, high], np.iinfo(dtype).min, np.iinfo(dtype).max).tolist()
        bounds = [self._read(float(end - (number or 0)), FLOAT32) for end in ends]
        if number is None:
            bounds = [self._apply("Sub", FLOAT32, x, self._zero(zero, FLOAT32)) for x in bounds]
        y = self._apply("Bounded", FLOAT32, y, *bounds)
        self._steps[node.output] = zero, y
        y = self._apply("LowBits", INT32, y)
        return self._as(
            dtype, y if number == 0 else self._apply("Add", INT32, y, self._zero(zero, INT32))
        )

    def _dequantized(self, node: Node) -> Reference:
        (x, scale, zero), dtype = node.inputs.values(), in_registers(node.output.dtype)
        own, steps = self._steps.get(x, (None, ANCHOR))
        if own and dtype == FLOAT32 and (own is zero or _number(own) == _number(zero) is not None):
            y = self._apply("Whole", dtype, steps)
        else:
            y = self._as(dtype, self._read(x, dtype))
            y = y if _number(zero) == 0 else self._apply("Sub", dtype, y, self._zero(zero, dtype))
        return self._apply("Multiply", dtype, y, self._read(scale, dtype))

    def _zero(self, zero: Value, dtype: DType) -> Reference:
        number = _number(zero)
        return (
            self._as(dtype, self._read(zero, dtype))
            if number is None
            else self._read(number, dtype)
        )

    def _as(self, dtype: DType, y: Reference) -> Reference:
        return self._apply("Cast", dtype, y)

    def _narrowed(self, y: Reference, node: Node) -> Reference:
        """For an op that computes float16 in float32, and rounds once."""
        return self._apply("Cast", FLOAT16, y) if node.output.dtype == FLOAT16 else y

    def _apply(self, op: str, dtype: DType, *reads: Reference) -> Reference:
        return peepholes.apply(self._expression, op, dtype, *reads)

    def _read(self, given: Value | float, dtype: DType) -> Reference:
        """`dtype` is for a number."""
        if not isinstance(given, Value):
            return self._expression.literal(given, dtype)
        return self._known.get(given) or self._expression.operand(given)


def _number(value: Value) -> int | None:
    array = value.constant if value.size == 1 else None
    return None if array is None else int(array.item())


def _is_all(value: Value, number: float) -> bool:
    array = value.constant if value.spec.size <= _MOST_READ else None
    return array is not None and bool((array == number).all())
