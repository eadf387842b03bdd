"""Make one batch norm of a scale and shifts that nothing absorbed."""

from functools import partial

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.graph.analysis.operands import stays_small, with_constant
from kernelry.graph.analysis.scaling import is_foldable
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches

# The steps of (x - mean) * scale + offset, and the ops that can spell each.
_STEPS = {"mean": ("Add", "Sub"), "scale": ("Multiply", "Multiply"), "offset": ("Add", "Sub")}


def collapse_batch_norm(graph: Graph) -> Graph:
    matches: dict[Node, Replacement] = {}
    # A kernel may round its scale and offset once, where the two ops round twice.
    taken = {node for node in graph.nodes if node.output in graph._before_jumps}
    for last in reversed(graph.nodes):
        if last.op not in ("Add", "Sub", "Multiply") or last in taken or not is_foldable(last):
            continue
        steps: dict[str, tuple[Node, Value]] = {}
        node: Node | None = last
        for name, ops in reversed(_STEPS.items()):
            if node and (found := with_constant(node, *ops)):
                x, steps[name] = found[0], (node, found[1])
                node = graph.producer(x) if graph.sole_consumer(x) else None
        if len(steps) > 1 and stays_small(constant for _, constant in steps.values()):
            taken.update(step for step, _ in steps.values())
            matches[last] = partial(_batch_norm, x, steps)
    return replace_matches(graph, matches)


def _batch_norm(x: Value, steps: dict[str, tuple[Node, Value]], new: Rewriter) -> Tensor:
    given: dict[str, Array] = {"mean": np.zeros(()), "variance": np.ones(())}
    for name in ("mean", "offset", "scale"):
        if name in steps:
            node, constant = steps[name]
            negated = node.op == ("Add" if name == "mean" else "Sub")
            given[name] = np.asarray(constant.constant) * (-1 if negated else 1)
    # Kernels have their fast path for parameters of one shape, such as [channels].
    shape = np.broadcast_shapes(*(array.shape for array in given.values()))
    while shape[:1] == (1,):
        shape = shape[1:]
    inputs = {"x": new[x]}
    for name, array in given.items():
        trimmed = array.reshape(array.shape[max(array.ndim - len(shape), 0) :])
        inputs[name] = new.constant(np.broadcast_to(trimmed, shape), x.dtype)
    return dispatch("FusedBatchNorm", inputs, {"epsilon": 0.0})
