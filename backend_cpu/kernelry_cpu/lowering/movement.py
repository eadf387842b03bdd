"""Data movement. Most of it only changes a view, and whoever reads the view follows it."""

from collections.abc import Callable

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.placement import is_in_place
from kernelry_cpu.program.lengths import hint, same
from kernelry_cpu.program.piecewise import Piecewise, pieces_of
from kernelry_cpu.program.views import View

# Each reader's work grows with the pieces, so a join of more is stored.
_MOST_PIECES = 32


def _reshape(lowering: Lowering, node: Node) -> View:
    return elementwise.reshaped(lowering.program, lowering[node.inputs["x"]], node.output.shape)


def _transpose(lowering: Lowering, node: Node) -> View | Piecewise:
    return lowering.in_pieces(node.inputs["x"]).transposed(node.attrs["perm"])


def _broadcast(lowering: Lowering, node: Node) -> View:
    return lowering[node.inputs["x"]].broadcast(node.output.shape)


def _slice(lowering: Lowering, node: Node) -> View | Piecewise:
    x, attrs = lowering.in_pieces(node.inputs["x"]), node.attrs
    return x.sliced(attrs["begin"], attrs["size"], attrs["strides"])


def _pad(lowering: Lowering, node: Node) -> View | Piecewise:
    fill = lowering.program.filled(node.attrs["constant_value"], node.output.dtype)
    x = lowering.in_pieces(node.inputs["x"])
    whole = elementwise.padded(lowering.program, x, node.attrs["paddings"], fill)
    return whole if isinstance(whole, View) else _joined(lowering, node, whole)


def _concat(lowering: Lowering, node: Node) -> View | Piecewise:
    axis, start, pieces = node.attrs["axis"], [0] * len(node.output.shape), []
    for value in node.inputs["tensors"]:
        pieces += pieces_of(lowering.in_pieces(value), tuple(start))
        start[axis] += value.shape[axis]
    whole = Piecewise(node.output.shape, tuple(pieces))
    return _over_carry(lowering, whole) or _joined(lowering, node, whole)


def _over_carry(lowering: Lowering, whole: Piecewise) -> View | None:
    """An update at a fixed place is a join, most of which lies in a loop's carry already."""
    moving = {view.buffer for _, view in whole.pieces if view.buffer.targets is not None}
    for x in lowering.graph.inputs if moving else ():
        out = lowering[x]
        if out.buffer not in moving or not same(out.shape, whole.shape):
            continue
        new = [pair for pair in whole.places_in(out) if not View.coincides_with(*pair)]
        is_small = 2 * sum(hint(view.size) for _, view in new) < hint(whole.size)
        if is_small and lowering.may_overwrite(x, ()):
            program = lowering.program
            apart = [
                (part, elementwise.stored(program, view) if view.buffer is out.buffer else view)
                for part, view in new
            ]
            for part, view in apart:
                elementwise.copy(program, part, view)
            return out
    return None


def _joined(lowering: Lowering, node: Node, whole: Piecewise) -> View | Piecewise:
    """Stored if most of it was already computed in its place. Otherwise its readers decide."""
    if len(whole.pieces) == 1:
        return whole.pieces[0].view
    out, reader = lowering.place_for(node.output), lowering.graph.sole_consumer(node.output)
    is_nested = reader is not None and reader.op in ("Concat", "PadV2")
    in_place = sum(view.size for part, view in whole.places_in(out) if part.coincides_with(view))
    if (2 * hint(in_place) >= hint(whole.size) and not is_nested) or len(
        whole.pieces
    ) > _MOST_PIECES:
        return elementwise.copy(lowering.program, out, whole)
    return whole


def _update_cache(lowering: Lowering, node: Node) -> View:
    update, axis, program = node.inputs["update"], node.attrs["axis"], lowering.program
    if is_in_place(lowering.graph, node):
        out = lowering.place_for(node.output)
    else:
        out = elementwise.stored(program, lowering.in_pieces(node.inputs["cache"]))
    part = out.along(axis, node.attrs["start"], update.shape[axis])
    if part.size:
        elementwise.copy(program, part, lowering.in_pieces(update))
    return out


LOWERINGS: dict[str, Callable[[Lowering, Node], View | Piecewise]] = {
    "Reshape": _reshape,
    "Transpose": _transpose,
    "BroadcastTo": _broadcast,
    "Slice": _slice,
    "PadV2": _pad,
    "Concat": _concat,
    "UpdateCache": _update_cache,
}
