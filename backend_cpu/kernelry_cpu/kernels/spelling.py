"""Writing a graph's nodes as the lines of a formula."""

from collections.abc import Callable

import kernelry as kr
from kernelry.graph import Node, Value
from kernelry_cpu.kernels import shortcuts
from kernelry_cpu.kernels.folds import REDUCTIONS
from kernelry_cpu.kernels.formulas import HEAD, Expression, Reference
from kernelry_cpu.kernels.program import Program
from kernelry_cpu.kernels.views import View

_ACTIVATIONS = {"relu": "Relu", "relu6": "Relu6", "elu": "Elu", "sigmoid": "Sigmoid"}
# A batch norm's parameters are read on the host only up to this size.
_MOST_READ = 1 << 14


class Spelling:
    """`shaped` gives an operand's view, for the node that reads it, the form its kernel needs.

    If it `rounds_freely`, a division by a constant may become a multiplication.
    """

    def __init__(
        self,
        program: Program,
        shaped: Callable[[View, Node], View] | None = None,
        rounds_freely: bool = False,
    ) -> None:
        self._program, self._shaped, self._rounds_freely = program, shaped, rounds_freely
        self._expression = Expression()
        self._known: dict[Value, Reference] = {}

    def head(self, node: Node, is_empty: bool) -> None:
        """The result of a kernel that adds its own bias, and its activation."""
        y = self._read(node, node.inputs.get("bias", 0.0)) if is_empty else HEAD
        activation = node.attrs.get("activation", "linear")
        if activation in ("prelu", "leakyrelu"):
            slopes = node.inputs.get("prelu_weights", node.attrs["leakyrelu_alpha"])
            y = self._apply("Prelu", y, self._read(node, slopes))
        elif activation != "linear":
            y = self._apply(_ACTIVATIONS[activation], y)
        self._known[node.output] = y

    def product_with_bias(self, node: Node) -> None:
        """The result of a kernel that leaves its bias to the formula."""
        bias = node.inputs.get("bias")
        self._known[node.output] = (
            self._apply("Add", HEAD, self._read(node, bias)) if bias else HEAD
        )

    def node(self, node: Node) -> None:
        self._known[node.output] = self._spelt(node)

    def finished(self, result: Value) -> Expression:
        self._expression.result = self._known[result]
        self._expression.prune()
        return self._expression

    def _spelt(self, node: Node) -> Reference:
        if node.op == "FusedBatchNorm":
            return self._batch_norm(node)
        reads = [self._read(node, value) for value in node.inputs.values()]
        if node.op == "Cast" and node.output.dtype == kr.bool:
            return self._apply("NotEqual", *reads, self._read(node, 0.0))
        if node.op in ("Reshape", "Cast"):
            return reads[0]
        if node.op == "RealDiv" and self._rounds_freely:
            return shortcuts.quotient(self._expression, *reads)
        numbers = () if node.op in REDUCTIONS else node.attrs.values()
        return self._apply(node.op, *reads, *(self._read(node, number) for number in numbers))

    def _batch_norm(self, node: Node) -> Reference:
        """The optimizer makes one of a plain scale and shift, so that form is kept cheap."""
        inputs, epsilon = node.inputs, node.attrs["epsilon"]

        def step(name: str, y: Reference, operand: Value | float) -> Reference:
            return self._apply(name, y, self._read(node, operand))

        y, factor = self._read(node, inputs["x"]), self._read(node, inputs.get("scale", 1.0))
        if not _is_all(inputs["mean"], 0):
            y = step("Sub", y, inputs["mean"])
        if epsilon or not _is_all(inputs["variance"], 1):
            variance = step("Add", self._read(node, inputs["variance"]), epsilon)
            factor = self._apply("RealDiv", factor, self._apply("Sqrt", variance))
        y = self._apply("Multiply", y, factor)
        return step("Add", y, inputs["offset"]) if "offset" in inputs else y

    def _apply(self, name: str, *reads: Reference) -> Reference:
        return shortcuts.apply(self._expression, name, *reads)

    def _read(self, reader: Node, given: Value | float) -> Reference:
        if not isinstance(given, Value):
            return self._expression.operand(self._program.filled(given))
        if known := self._known.get(given):
            return known
        view = self._program[given]
        return self._expression.operand(self._shaped(view, reader) if self._shaped else view)


def _is_all(value: Value, number: float) -> bool:
    array = value.constant if value.spec.size <= _MOST_READ else None
    return array is not None and bool((array == number).all())
