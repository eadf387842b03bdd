"""From a file's nodes to those that can run in one order."""

from collections.abc import Sequence
from typing import Any

from kernelry.formats.tfjs.control.blocks import BRANCHES, LOOPS, Budget, Nodes, ancestors, follows
from kernelry.formats.tfjs.control.conditionals import structured
from kernelry.formats.tfjs.control.frames import FRAME_OPS
from kernelry.formats.tfjs.control.library import CALLS, Library
from kernelry.formats.tfjs.nodes import FileNode

CONTROL_OPS = frozenset((*FRAME_OPS, "Switch", "Merge", *LOOPS, *BRANCHES, *CALLS))


def with_blocks(nodes: Nodes, outputs: Sequence[str], library: Any) -> dict[str, FileNode]:
    """What `outputs` need, where each loop and each branch is one node."""
    budget = Budget()
    functions = Library(library, budget)
    expanded = functions.expanded(ancestors(nodes, outputs, follows).values())
    return structured(expanded | functions.constants, outputs, budget)
