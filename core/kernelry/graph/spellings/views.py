"""A chain of reshapes, transposes, broadcasts and scales as one strided view of its source.

    k [b, s, g, d], transposed to [b, g, s, d], each head repeated r times, as [b * g * r, s, d]
    lengths     b           g   r   s       d
    strides     s * g * d   d   0   g * d   1

A view is those digits, outermost first. It has no shape, so a reshape changes nothing, and `cut`
groups the digits for any shape. However long the chain was, one transpose makes the view.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelry.engine.data.dims import Length
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.spellings.numbers import ONE, Number, as_multiple
from kernelry.ops.arguments import with_rank
from kernelry.ops.manipulation import broadcast_to, operand_as

MOVES = ("Reshape", "Transpose")
SCALES = ("Multiply", "RealDiv")


class Digit(NamedTuple):
    length: Length
    stride: Length


@dataclass(frozen=True)
class View:
    source: Value
    digits: tuple[Digit, ...]
    factor: Number = ONE
    # The nodes that it stands for.
    nodes: tuple[Node, ...] = ()

    @staticmethod
    def whole(source: Value) -> "View":
        return View(source, _merged([Digit(source.size, 1)]))

    @property
    def moves(self) -> bool:
        """Whether it takes a transpose to make."""
        return len(_merged([digit for digit in self.digits if digit.stride])) > 1

    def cut(self, shape: Shape) -> list[list[Digit]] | None:
        """The digits of each axis; None if an axis would end in the middle of one."""
        digits, groups = list(self.digits), list[list[Digit]]()
        for length in reversed(shape):
            group: list[Digit] = []
            while length != 1:
                size, stride = digits.pop()
                if size > length:
                    if size % length:
                        return None
                    digits.append(Digit(size // length, stride * length))
                    size = length
                elif length % size:
                    return None
                group.insert(0, Digit(size, stride))
                length //= size
            groups.insert(0, group)
        return groups

    def transposed(self, shape: Shape, perm: Sequence[int]) -> "View | None":
        if (groups := self.cut(shape)) is None:
            return None
        return replace(self, digits=_merged([digit for axis in perm for digit in groups[axis]]))

    def swapped(self, shape: Shape) -> "View | None":
        """With the last two axes of `shape` exchanged."""
        return self.transposed((math.prod(shape[:-2]), *shape[-2:]), (0, 2, 1))

    def after(self, node: Node) -> "View | None":
        """What `node` makes of this view."""
        view: View | None = self
        if node.op == "Transpose":
            view = self.transposed(node.inputs["x"].shape, node.attrs["perm"])
        elif node.op == "BroadcastTo":
            view = self.broadcast(node.inputs["x"].shape, node.output.shape)
        elif multiple := as_multiple(node):
            view = replace(self, factor=self.factor.times(multiple[1]))
        return view and replace(view, nodes=(*self.nodes, node))

    def broadcast(self, shape: Shape, target: Shape) -> "View | None":
        if (groups := self.cut(with_rank(shape, len(target)))) is None:
            return None
        filled = (group or [Digit(n, 0)] for group, n in zip(groups, target, strict=True))
        return replace(self, digits=_merged([digit for group in filled for digit in group]))

    def first_along(self, shape: Shape, axis: int) -> "View | None":
        """With `axis` cut down to its first position."""
        if (groups := self.cut(shape)) is None:
            return None
        del groups[axis]
        return replace(self, digits=_merged([digit for group in groups for digit in group]))

    def made(self, source: Tensor, shape: Shape) -> Tensor:
        """The view, in `shape`, without its factor."""
        # An axis for each of `shape`, if they fit, spares a reshape and is what exporters write.
        groups = self.cut(shape) or [list(self.digits)]
        digits = [digit for group in groups for digit in group or [Digit(1, 0)]]
        own, y = tuple(length if stride else 1 for length, stride in digits), source
        if self.moves:
            order = sorted(range(len(own)), key=lambda i: -(digits[i].stride or source.size))
            perm = tuple(map(order.index, range(len(order))))
            x = operand_as(source, tuple(own[i] for i in order))
            y = dispatch("Transpose", {"x": x}, {"perm": perm})
        if not all(digit.stride for digit in self.digits):
            y = broadcast_to(operand_as(y, own), tuple(digit.length for digit in digits))
        return operand_as(y, shape)


def view_of(graph: Graph, value: Value, ops: Container[str], shared: bool = False) -> View:
    """Back through these `ops`; and through values that others read too, if `shared`."""
    chain = []
    while (node := graph.producer(value)) and node.op in ops:
        multiple = as_multiple(node)
        if (node.op in SCALES and not multiple) or not (shared or graph.sole_consumer(value)):
            break
        chain.append(node)
        value = multiple[0] if multiple else node.inputs["x"]
    view = View.whole(value)
    for node in reversed(chain):
        view = view.after(node) or View.whole(node.output)
    return view


def _merged(digits: list[Digit]) -> tuple[Digit, ...]:
    merged: list[Digit] = []
    for length, stride in digits:
        if merged and length != 1 and merged[-1].stride == length * stride:
            merged[-1] = Digit(merged[-1].length * length, stride)
        elif length != 1:
            merged.append(Digit(length, stride))
    return tuple(merged)
