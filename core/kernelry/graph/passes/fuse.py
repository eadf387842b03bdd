"""Make one kernel of a product, the bias after it and the activation after that."""

import math
from dataclasses import dataclass, field

import numpy as np

from kernelry.engine.data.dims import Dim
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.graph.analysis.axes import VIEWS, axis_map
from kernelry.graph.analysis.operands import peak
from kernelry.graph.analysis.products import PRODUCTS, activation_of
from kernelry.graph.digits import SHORT_BITS, is_short
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Rewriter, replace_matches
from kernelry.ops.arguments import with_rank
from kernelry.ops.epilogue import ACTIVATIONS, DEFAULT_ATTRS, FUSED_KERNELS
from kernelry.ops.manipulation import broadcast_to, operand_as

_ACTIVATION_NAMES = {kernel: name for name, kernel in ACTIVATIONS.items() if kernel}


def fuse(graph: Graph) -> Graph:
    products = (n for n in graph.nodes if n.op in PRODUCTS and activation_of(n) == "linear")
    chains = (_Chain(node).extended(graph) for node in products)
    matches = {chain.last: chain.fused for chain in chains if chain.last}
    return replace_matches(graph, matches)


@dataclass
class _Chain:
    """A product, and the nodes after it that its kernel can take over."""

    product: Node
    last: Node | None = None
    # Reshapes and transposes among those nodes, which are repeated after the fused kernel.
    views: list[Node] = field(default_factory=list)
    # Each term of the bias, and whether it is subtracted.
    terms: list[tuple[Value, bool]] = field(default_factory=list)
    activation: Node | None = None

    def extended(self, graph: Graph) -> "_Chain":
        if "bias" in self.product.inputs:
            self.terms.append((self.product.inputs["bias"], False))
        y, views = self.product.output, []
        axis: int | None = len(y.shape) - 1
        while self.activation is None and (node := graph.sole_consumer(y)):
            if node.op in VIEWS:
                views.append(node)
                axis = axis_map(node, y).counterpart(axis)
            elif self._absorb(graph, node, y, axis):
                self.last = node
                self.views += views
                views = []
            else:
                break
            y = node.output
        return self

    def _absorb(self, graph: Graph, node: Node, y: Value, axis: int | None) -> bool:
        if node.op not in ("Add", "Sub", *_ACTIVATION_NAMES) or node.output.shape != y.shape:
            return False
        first, *rest = node.operands()
        if first is not y and node.op != "Add":
            return False
        parameter = first if first is not y else next(iter(rest), None)
        if parameter is not None and not is_per_channel(parameter, y, axis):
            return False
        if parameter is None or node.op == "Prelu":
            self.activation = node
            return True
        is_residual = Dim.same(parameter.shape, y.shape) and graph.producer(parameter) is not None
        can_join = not self.terms or (parameter.is_constant and self.terms[0][0].is_constant)
        if not can_join or is_residual or self._would_blur(graph, parameter):
            return False
        self.terms.append((parameter, node.op == "Sub"))
        return True

    def _would_blur(self, graph: Graph, term: Value) -> bool:
        """A kernel's sums start from its bias, whose terms are added up first."""
        if not term.is_constant or term.dtype.kind != "f":
            return False
        if 2**SHORT_BITS < peak(term) < math.inf:  # as in `y + 2**23 - 2**23`, which rounds y
            return True
        at_stake = self.terms or self.product.output in graph._before_jumps
        if not at_stake or graph.may_round(self.product):
            return False
        return not is_short(np.asarray(term.constant))

    def fused(self, new: Rewriter) -> Tensor:
        channels = self.product.output.shape[-1]

        def vector(value: Value) -> Tensor:
            flat = operand_as(new[value], (value.spec.size,))
            return flat if flat.size == channels else broadcast_to(flat, channels)

        inputs, attrs = new.inputs_of(self.product), {**self.product.attrs, **DEFAULT_ATTRS}
        if terms := [-vector(value) if minus else vector(value) for value, minus in self.terms]:
            inputs["bias"] = sum(terms[1:], start=terms[0])
        if node := self.activation:
            attrs["activation"] = _ACTIVATION_NAMES[node.op]
            if node.op == "Prelu":
                inputs["prelu_weights"] = vector(node.inputs["b"])
            if node.op == "LeakyRelu":
                attrs["leakyrelu_alpha"] = node.attrs["alpha"]
        y = dispatch(FUSED_KERNELS[PRODUCTS[self.product.op]], inputs, attrs)
        for view in self.views:
            y = dispatch(view.op, {"x": y}, view.attrs)
        return y


def is_per_channel(parameter: Value, y: Value, axis: int | None) -> bool:
    """Whether `parameter`, broadcast against `y`, varies along `axis` at most."""
    size = parameter.spec.size
    if Dim.is_one(size) or axis is None:
        return Dim.is_one(size)
    return Dim.same((with_rank(parameter.shape, len(y.shape))[axis], y.shape[axis]), (size, size))
