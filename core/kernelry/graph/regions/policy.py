"""What a backend says about the regions that it can run."""

import sys

from kernelry.engine.errors import BackendError
from kernelry.graph.ir import Node
from kernelry.graph.regions.region import Region
from kernelry.ops.layers.norms import LAYER_NORM, RMS_NORM

_ROLES = ("elementwise", "anchor", "reduction", "other", "opaque")
_ROLE_OF_KIND: dict[str | None, str] = {
    "elementwise": "elementwise",
    "product": "anchor",
    "reduction": "reduction",
}


class RegionPolicy:
    """Joins all that the ops' traits allow. A backend overrides the methods where it cannot."""

    def role(self, node: Node) -> str:
        """The part that a node can play in a region.

        An "elementwise" node goes in formulas, an "anchor" applies one to its result, and a
        "reduction" to its first input. An "other" node joins only where its op is looked for, as
        a Reshape, a Softmax or a norm is. An "opaque" one is always alone.
        """
        return _ROLE_OF_KIND.get(node.traits.kind, "other")

    def in_rows(self, node: Node) -> bool:
        """Whether a node that works along the last axis of its first input can be among rows.

        It is asked of reductions over that axis, and of "other" nodes that keep the input's shape.
        """
        return node.traits.kind == "reduction" or node.op in (LAYER_NORM, RMS_NORM)

    def may_repeat(self, region: Region, kind: str) -> bool:
        """Whether to compute `region` again rather than store it.

        For "rows" that is in each pass over a row. For "reduction" it is in both of two regions
        that read it, of which one reduces; its nodes are then in both.
        """
        return kind == "rows"

    def most_nodes(self, kind: str) -> int:
        """The size at which a "formula" or "rows" stop growing. An epilogue is a formula."""
        return sys.maxsize

    def accepts(self, region: Region) -> bool:
        """Asked before each join, of what it would make. If not, the parts stay as they were."""
        return True


def role_of(node: Node, policy: RegionPolicy) -> str:
    role = policy.role(node) if len(node.outputs) == 1 else "opaque"
    if role not in _ROLES:
        raise BackendError(
            f"find_regions: the policy gives {node.op} the role {role!r}. "
            f"Return one of {', '.join(_ROLES)}."
        )
    return role
