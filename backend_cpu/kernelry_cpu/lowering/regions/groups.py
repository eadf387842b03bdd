"""The kinds of group. A group is nodes that are lowered together; only its result is stored."""

from dataclasses import dataclass

from typing_extensions import override

from kernelry.graph import Node, Value
from kernelry_cpu.program.views import Shape


@dataclass(eq=False)
class Group:
    # In an order in which they can run.
    nodes: list[Node]

    @property
    def result(self) -> Value:
        return self.nodes[-1].output

    @property
    def name(self) -> str:
        """What profiles call its steps."""
        return self.nodes[-1].op


class Single(Group):
    """One node that shares its kernel with nothing."""


@dataclass(eq=False)
class Elementwise(Group):
    # Whether reshapes that keep the last axis are among the nodes.
    has_reshapes: bool = False


class Anchored(Group):
    """A product or a window, and then the nodes of its epilogue."""

    @property
    def anchor(self) -> Node:
        return self.nodes[0]

    @property
    @override
    def name(self) -> str:
        return self.anchor.op


class Reduced(Group):
    """The elementwise nodes that give a reduction's terms, if any, and then the reduction."""


@dataclass(eq=False)
class Rows(Group):
    """Elementwise nodes and reductions along the last axis of `shape`, as in a layer norm."""

    shape: Shape

    @property
    @override
    def name(self) -> str:
        return next(node.op for node in self.nodes if "axes" in node.attrs)
