"""A region: nodes that a backend runs as one kernel."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from kernelry.graph.ir import Node, Value

Kind = Literal["single", "formula", "anchored", "reduction", "rows", "attention"]


class AttentionParts(NamedTuple):
    """What the nodes of `softmax(scoring(q @ k.mT)) @ v` do."""

    #: The products of the queries and the keys, and of the weights and the values.
    first: Node
    second: Node
    #: The reshapes and elementwise nodes between the first product and the softmax.
    scoring: tuple[Node, ...]
    #: The queries whose weights are replaced by 0: "none", "nan", or those that a Select marks.
    blanks: Literal["none", "nan"] | Node
    #: q, k and v, each with whether its last two axes must be swapped to put its depth last.
    qkv: tuple[tuple[Value, bool], ...]


@dataclass(frozen=True, eq=False, slots=True)
class Region:
    """Nodes that share a kernel. Other regions read only the outputs of the last."""

    kind: Kind
    #: In an order in which they can run.
    nodes: tuple[Node, ...]
    #: The anchor, the first node that reduces, or attention's first product; else the last node.
    main: Node
    #: Only for that kind.
    attention: AttentionParts | None = None

    @property
    def result(self) -> Value:
        """The first of `outputs`."""
        return self.nodes[-1].output

    @property
    def outputs(self) -> tuple[Value, ...]:
        """Those of the last node. Only a "single" region may have several."""
        return self.nodes[-1].outputs

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The values that it reads and does not make, constants too, each once."""
        made = {node.output for node in self.nodes}
        read = (value for node in self.nodes for value in node.operands() if value not in made)
        return tuple(dict.fromkeys(read))

    @property
    def has_reshapes(self) -> bool:
        """In a formula or an epilogue they keep the last axis, and the region `is_flat`."""
        return any(node.op == "Reshape" for node in self.nodes)

    @property
    def is_flat(self) -> bool:
        """Whether each operand, but an anchor's, is one number, one row, or not broadcast.

        Then a kernel can see every value as `[rows, channels]`.
        """
        nodes = self.nodes[1:] if self.kind == "anchored" else self.nodes
        return all(
            value.size in (1, node.output.size, *value.shape[-1:])
            for node in nodes
            for value in node.operands()
        )
