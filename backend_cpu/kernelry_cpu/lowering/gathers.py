"""GatherV2, Resample and Scatter. Constant indices are checked once, and others in each run."""

import numpy as np

from kernelry.graph import Node
from kernelry_cpu.impl.movement import check_indices
from kernelry_cpu.kernels import elementwise, gather, indices, scatter
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.program.lengths import hint, is_free
from kernelry_cpu.program.views import Array, View


def lower(lowering: Lowering, node: Node) -> View:
    x, axis, program = node.inputs["x"], node.attrs["axis"], lowering.program
    # Even a result that is empty has its indices checked.
    table = _words(lowering, node) if node.inputs["indices"].spec.size else None
    if table is None or 0 in (x.spec.size, node.output.spec.size):
        return lowering.new(node.output)
    weights = node.inputs.get("weights")
    factors = weights and elementwise.dense(program, lowering[weights])
    table = elementwise.reshaped(program, table, table.shape if weights else (1, table.size))
    return gather.gather(
        program, lowering.place_for(node.output), lowering[x], axis, table, factors
    )


def lower_scatter(lowering: Lowering, node: Node) -> View:
    """In place, if nothing needs the old contents."""
    x, updates, program = node.inputs["x"], node.inputs["updates"], lowering.program
    table = _words(lowering, node) if node.inputs["indices"].size else None
    if table is None or not x.size:
        return lowering[x]
    if lowering.may_overwrite(x, ()):
        out = lowering[x]
    else:
        place = lowering.place_for(node.output)
        out = elementwise.copy(
            program, place if place.is_dense else lowering.new(x), lowering.in_pieces(x)
        )
    read = elementwise.stored if lowering.lies_in(updates, out.buffer) else elementwise.dense
    rows = read(program, lowering.in_pieces(updates))
    scatter.scatter(program, out, node.attrs["axis"], table, rows, node.attrs["add"])
    return out


def _words(lowering: Lowering, node: Node) -> View:
    given, shape, axis = node.inputs["indices"], node.inputs["x"].shape, node.attrs["axis"]
    program, word = lowering.program, lowering.program.target.word
    # In a branch or a loop that never runs, a bad index is no error.
    is_sure = given.is_constant and node.output.size and shape[axis] and not is_free(shape[axis])
    if not is_sure or (lowering.borrowed and given.peak >= shape[axis]):
        return indices.checked(
            program, elementwise.dense(program, lowering[given]), node.op, shape, axis
        )

    def convert(array: Array) -> Array:
        check_indices(array, tuple(map(hint, shape)), axis, node.op)
        return np.asarray(array.astype(np.int64).ravel() % shape[axis], word)

    return program.laid_out(lowering[given], given.shape, word, ("words", shape[axis]), convert)
