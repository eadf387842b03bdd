"""Replace a matmul of floats with dequantized weights by MatMulNBits, so that they stay narrow."""

import math
from dataclasses import dataclass

from kernelry.engine.data.dtypes import float32, int8, uint8
from kernelry.engine.data.spec import Shape, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.routing import may_reach_override
from kernelry.engine.registry.backends import current_device
from kernelry.graph.analysis.products import activation_of
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Rewriter, replace_matches
from kernelry.graph.spellings.levels import Levels, levels_of, prefers
from kernelry.graph.spellings.views import View
from kernelry.ops.arrangement import matrix_transpose
from kernelry.ops.manipulation import broadcast_to, pad_along, reshape
from kernelry.ops.promotion import cast
from kernelry.ops.quantized.blocks import BLOCK_STEP, MATMUL_NBITS, block_matmul, packed
from kernelry.ops.quantized.levels import BYTES, DEQUANTIZE

# For weights that have one scale for each column, or longer blocks.
_LONGEST_BLOCK = 256
# For those, if no such block divides the depth.
_PADDED_BLOCK = 64
_PROBE: dict[str, Spec] = {
    "a": Spec((16, 32), float32),
    "b": Spec((16, 1, 16), uint8),
    "scales": Spec((16, 1), float32),
}


def recognize_narrow_weights(graph: Graph) -> Graph:
    if not any(node.op is DEQUANTIZE for node in graph.nodes):
        return graph
    if not prefers({MATMUL_NBITS: _PROBE}) or may_reach_override("_FusedMatMul", current_device()):
        return graph
    products = (node for node in graph.nodes if node.op in ("BatchMatMul", "_FusedMatMul"))
    found = filter(None, (_match(graph, node) for node in products))
    return replace_matches(graph, {each.product: each.made for each in found})


@dataclass(frozen=True)
class _Match:
    product: Node
    weights: Levels
    # The scales and the zero points, as [columns, runs].
    tables: list[View]
    # Of the levels: the columns, the runs that share parameters, and a run's length.
    shape: Shape
    block: int

    def made(self, new: Rewriter) -> Tensor:
        source, inputs = self.weights.source, new.inputs_of(self.product)
        bits = 4 if source.peak <= (8 if source.dtype == int8 else 15) and _fits(source) else 8
        middle = 2 ** (bits - 1) if source.dtype == int8 else 0
        levels = cast(self.weights.made(new), uint8) + middle
        levels = levels if self.product.attrs["transpose_b"] else matrix_transpose(levels)
        table = self.shape[0], -(-levels.shape[-1] // self.block)
        scales, zeros = (view.made(new[view.source], self.shape[:2]) for view in self.tables)
        if missing := -levels.shape[-1] % self.block:
            levels = pad_along(levels, levels.ndim - 1, 0, missing)
            scales, zeros = broadcast_to(scales, table), broadcast_to(zeros, table)
        stated = self.tables[1].source.constant
        is_symmetric = stated is not None and bool((stated == 2 ** (bits - 1) - middle).all())
        y = block_matmul(
            reshape(inputs["a"], (math.prod(inputs["a"].shape[:2]), inputs["a"].shape[2])),
            packed(reshape(levels, (*table, self.block)), bits),
            scales,
            None if is_symmetric else cast(zeros, scales.dtype) + middle,
            inputs.get("bias"),
            bits=bits,
            block_size=self.block,
        )
        return reshape(y, self.product.output.shape)


def _fits(levels: Value) -> bool:
    """A peak of 8 is that of -8 in 4 bits, or of 8 in 5."""
    array = levels.constant if (levels.dtype, levels.peak) == (int8, 8) else None
    return array is None or bool(array.max() < 8)


def _match(graph: Graph, node: Node) -> _Match | None:
    if node.attrs["transpose_a"] or activation_of(node) != "linear":
        return None
    b, order = node.inputs["b"], (0, 1, 2) if node.attrs["transpose_b"] else (0, 2, 1)
    if b.shape[0] != 1 or not b.size:
        return None
    whole = _before_cut(graph, b, order[2] - 1)
    weights, seen = levels_of(graph, whole), (1, *whole.shape[-2:])
    if not weights or weights.source.dtype not in BYTES:
        return None
    if not all(value.is_constant for value in weights.dequantize.operands()):
        return None
    if not math.isfinite(weights.parameters[0].peak):
        return None
    (columns, depth), terms = (seen[axis] for axis in order[1:]), b.shape[order[2]]
    views = [weights.spread(value, seen, order) for value in weights.parameters]
    # The last digit of each says for how many terms it stays the same.
    runs = (v.digits[-1].length if v and v.digits and not v.digits[-1].stride else 1 for v in views)
    run = math.gcd(depth, *runs)
    block = math.gcd(run, _LONGEST_BLOCK)
    if run == depth and depth % _PADDED_BLOCK:
        block = _PADDED_BLOCK
    else:
        run = block
    shape = (columns, depth // run, run)
    tables = [table for view in views if view and (table := view.first_along(shape, 2))]
    if len(tables) < 2 or block <= BLOCK_STEP or depth - terms >= block:
        return None
    return _Match(node, weights, tables, shape, block)


def _before_cut(graph: Graph, b: Value, axis: int) -> Value:
    """A last block that is not whole is dequantized with padding, which is then cut off."""
    node = graph.producer(b)
    cut = graph.producer(node.inputs["x"]) if node and node.op == "Reshape" else None
    if not cut or cut.op != "Slice" or cut.output.shape != b.shape[1:]:
        return b
    whole: Value = cut.inputs["x"]
    from_start = (cut.attrs["begin"], cut.attrs["strides"]) == ((0, 0), (1, 1))
    return whole if from_start and whole.shape[1 - axis] == b.shape[2 - axis] else b
