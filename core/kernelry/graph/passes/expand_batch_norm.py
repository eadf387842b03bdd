"""Spell a batch norm with constant parameters as a scale and shifts, which other passes absorb."""

from functools import partial

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.tensor import Tensor
from kernelry.graph.analysis.axes import VIEWS
from kernelry.graph.analysis.operands import small_constant, stays_small
from kernelry.graph.analysis.scaling import REACH, is_foldable
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches


def expand_batch_norm(graph: Graph) -> Graph:
    norms = (node for node in graph.nodes if node.op == "FusedBatchNorm" and is_foldable(node))
    matches = {node: each for node in norms if (each := _expansion(graph, node))}
    return replace_matches(graph, matches)


def _expansion(graph: Graph, node: Node) -> Replacement | None:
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
        factor = given["scale"] / np.sqrt(given["variance"] + node.attrs["epsilon"])
        shift = offset - mean * factor
        if not (np.abs(factor).max() <= REACH and np.abs(shift).max() <= REACH):
            return None
    if _is_rounded(graph, node.inputs["x"]):
        mean, offset = np.zeros(()), shift
    return partial(_affine, node.inputs["x"], mean, factor, offset)


def _is_rounded(graph: Graph, x: Value) -> bool:
    """Whether `x` is a trained product's, which lacks the digits that one shift for two loses."""
    while (node := graph.producer(x)) and node.op in VIEWS:
        x = node.inputs["x"]
    return node is not None and graph.may_round(node)


def _affine(x: Value, mean: Array, factor: Array, offset: Array, new: Rewriter) -> Tensor:
    # The mean goes first and alone, or data that lies close to it would lose its digits.
    y = new[x] - new.constant(mean, x.dtype) if mean.any() else new[x]
    y = y * new.constant(factor, x.dtype)
    return y + new.constant(offset, x.dtype) if offset.any() else y
