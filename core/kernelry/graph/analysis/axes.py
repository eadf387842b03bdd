"""Which axes of a node's operand are which axes of its result."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelry.engine.data.dims import Dim
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Shape
from kernelry.graph.ir import Node, Value

Axes = tuple[int, ...]
# The ops for which `axis_map` accounts for every element.
VIEWS = ("Reshape", "Transpose")


@dataclass(frozen=True)
class AxisMap:
    """Groups of source axes and of target axes that count through the same positions.

    An axis that the node mixes, cuts or extends is in no group.
    """

    source: Shape
    target: Shape
    groups: list[tuple[Axes, Axes]]

    def reversed(self) -> "AxisMap":
        return AxisMap(self.target, self.source, [(to, of) for of, to in self.groups])

    def covered(self, axes: frozenset[int]) -> frozenset[int]:
        """The target axes that come from the source `axes` alone."""
        return frozenset(axis for of, to in self.groups if axes.issuperset(of) for axis in to)

    def counterpart(self, axis: int | None) -> int | None:
        """The target axis that is source `axis`, neither split nor merged."""
        return next((to[0] for of, to in self.groups if of == (axis,) and len(to) == 1), None)

    def carry(self, array: Array) -> Array:
        """An array that broadcasts against the source, as one that does against the target."""
        varying = [group for group in self.groups if any(array.shape[i] > 1 for i in group[0])]
        varying.sort(key=lambda group: group[1])
        of, to = ([axis for group in varying for axis in group[side]] for side in (0, 1))
        whole: tuple[Any, ...] = tuple(n if axis in of else 1 for axis, n in enumerate(self.source))
        array = array if array.shape == whole else np.broadcast_to(array, whole)
        ordered = array.transpose(of + [axis for axis in range(array.ndim) if axis not in of])
        return ordered.reshape([n if axis in to else 1 for axis, n in enumerate(self.target)])


def axis_map(node: Node, operand: Value) -> AxisMap:
    """From `operand` to the result. An unknown op keeps the axes whose length it keeps."""
    source, target, attrs = operand.shape, node.output.shape, node.attrs
    if node.op == "Reshape":
        return AxisMap(source, target, _reshape_groups(source, target))
    pairs = [(axis, axis) for axis in range(len(source))] if len(source) == len(target) else []
    if node.traits.kind == "elementwise":
        pairs = list(enumerate(range(len(target) - len(source), len(target))))
    elif node.op == "Transpose":
        pairs = [(axis, i) for i, axis in enumerate(attrs["perm"])]
    elif node.op in ("MaxPool", "AvgPool"):
        pairs = [(0, 0), (3, 3)]
    elif node.traits.kind == "reduction":
        kept = [axis for axis in range(len(source)) if axis not in attrs["axes"]]
        pairs = [(axis, axis if attrs["keep_dims"] else i) for i, axis in enumerate(kept)]
    elif node.op == "Slice":
        pairs = [pair for pair, step in zip(pairs, attrs["strides"], strict=True) if step == 1]
    return AxisMap(source, target, [((i,), (j,)) for i, j in pairs if source[i] == target[j]])


def _reshape_groups(source: Shape, target: Shape) -> list[tuple[Axes, Axes]]:
    if 0 in source:
        return []
    groups: list[tuple[Axes, Axes]] = []
    sources, targets = (
        [i for i, n in enumerate(shape) if not Dim.is_one(n)] for shape in (source, target)
    )
    while sources:
        of, to = [sources.pop()], [targets.pop()]
        have, need = source[of[0]], target[to[0]]
        while have != need:
            if have < need:
                of.insert(0, sources.pop())
                have *= source[of[0]]
            else:
                to.insert(0, targets.pop())
                need *= target[to[0]]
        groups.append((tuple(of), tuple(to)))
    return groups
