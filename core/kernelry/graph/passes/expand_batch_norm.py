"""Spell a batch norm with constant parameters as a scale and shifts, which other passes absorb."""

from functools import partial

import numpy as np

from kernelry.engine.dtypes import Array
from kernelry.engine.tensor import Tensor
from kernelry.graph.analysis.operands import small_constant, stays_small
from kernelry.graph.analysis.scaling import MAX_CANCELLATION, REACH, is_foldable
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.passes.fold_constants import fold_constants
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches


def expand_batch_norm(graph: Graph) -> Graph:
    graph = fold_constants(graph)
    norms = (node for node in graph.nodes if node.op == "FusedBatchNorm" and is_foldable(node))
    return replace_matches(graph, {node: each for node in norms if (each := _expansion(node))})


def _expansion(node: Node) -> Replacement | None:
    given = {"offset": np.zeros(()), "scale": np.ones(())}
    for name, value in node.inputs.items():
        if name != "x":
            if (array := small_constant(value)) is None:
                return None
            with np.errstate(invalid="ignore"):  # a signalling NaN
                given[name] = array.astype(np.float64)
    if not stays_small(given.values()):
        return None
    mean, offset = given["mean"], given["offset"]
    with np.errstate(all="ignore"):
        inverse_deviation = 1 / np.sqrt(given["variance"] + node.attrs["epsilon"])
        factor = given["scale"] * inverse_deviation
        shift = offset - mean * factor
        if not (np.abs(factor).max() <= REACH and np.abs(shift).max() <= REACH):
            return None
        if np.abs(mean * inverse_deviation).max() > MAX_CANCELLATION:
            return partial(_affine, node.inputs["x"], mean, factor, offset)
    return partial(_affine, node.inputs["x"], None, factor, shift)


def _affine(x: Value, mean: Array | None, factor: Array, shift: Array, new: Rewriter) -> Tensor:
    y = new[x] if mean is None else new[x] - new.constant(mean, x.dtype)
    y = y * new.constant(factor, x.dtype)
    return y + new.constant(shift, x.dtype) if shift.any() else y
