"""Which nodes can work on a transposed operand, and what becomes of their attributes."""

from kernelry.engine.data.spec import Attrs, Inputs
from kernelry.graph.analysis.axes import Axes
from kernelry.graph.ir import Node


def has_layouts(node: Node) -> bool:
    """Whether the node works in layouts other than its own."""
    traits = node.traits
    if "any_layout" in traits.properties:
        return next(node.operands()).ndim == node.output.ndim
    return traits.kind in ("elementwise", "reduction") or "rowwise" in traits.properties


def laid_out(node: Node) -> Inputs:
    """The inputs that change with its layout. The others are tables, such as indices."""
    if node.traits.kind == "elementwise":
        return node.inputs
    first = next(iter(node.inputs))
    return {first: node.inputs[first]}


def works_in(node: Node, perm: Axes) -> bool:
    """Whether it can be computed before a transpose by `perm`, if it has layouts at all."""
    traits = node.traits
    if traits.kind == "reduction" and "stepwise" not in traits.properties:
        # A position, for one, counts through the axes in their order.
        moved = [perm[axis] for axis in node.attrs["axes"]]
        return moved == sorted(moved)
    return "rowwise" not in traits.properties or perm[-1] == len(perm) - 1


def attrs_in(node: Node, perm: Axes) -> Attrs:
    """Its attributes, when it is computed before a transpose by `perm`."""
    attrs = dict(node.attrs)
    if node.traits.kind == "reduction":
        attrs["axes"] = tuple(sorted(perm[axis] for axis in attrs["axes"]))
    elif "any_layout" in node.traits.properties:
        for name, value in node.attrs.items():
            if isinstance(value, tuple):
                attrs[name] = tuple(value[axis] for axis in inverse(perm))
            elif name == "axis" and value is not None:
                attrs[name] = perm[value]
    return attrs


def perm_after(node: Node, perm: Axes) -> Axes:
    """The transpose that its result then needs."""
    if node.traits.kind != "reduction" or node.attrs["keep_dims"]:
        return perm
    kept = [axis for i, axis in enumerate(perm) if i not in node.attrs["axes"]]
    return tuple(map(sorted(kept).index, kept))


def identity(rank: int) -> Axes:
    return tuple(range(rank))


def inverse(perm: Axes) -> Axes:
    return tuple(map(perm.index, range(len(perm))))
