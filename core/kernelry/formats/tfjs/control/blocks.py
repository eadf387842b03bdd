"""Nodes that hold graphs, and walking over nodes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from kernelry.engine.errors import ModelError
from kernelry.engine.lazy import lazy
from kernelry.formats.limits import MAX_INLINED_NODES
from kernelry.formats.program import Step, in_running_order
from kernelry.formats.tfjs.nodes import FileNode, split_reference

Nodes: TypeAlias = Mapping[str, FileNode]
LOOPS, BRANCHES = ("While", "StatelessWhile"), ("If", "StatelessIf")
_NO_NODE = FileNode("", "")


@dataclass(frozen=True)
class Block:
    """A graph within a node. Any value that it does not define is one of those around it."""

    inputs: tuple[str, ...]
    nodes: Nodes
    outputs: tuple[str, ...]

    @lazy
    def captures(self) -> tuple[str, ...]:
        used = dict.fromkeys([*(x for n in self.nodes.values() for x in uses(n)), *self.outputs])
        return tuple(x for x in used if x not in self.inputs and node_name(x) not in self.nodes)


@dataclass(frozen=True)
class Nested(FileNode):
    """A loop holds its condition and its body. A branch holds `then` and `else`."""

    blocks: tuple[Block, ...] = ()


class Budget:
    """Nodes are copied into each place that uses them, which a small file could make endless."""

    def __init__(self) -> None:
        self._left = MAX_INLINED_NODES

    def spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise ModelError(
                f"its functions, loops and branches expand to more than {MAX_INLINED_NODES} "
                "nodes, which is the most that is read."
            )


def node_name(reference: str) -> str:
    return split_reference(reference)[0]


def output_of(name: str, index: int) -> str:
    return f"{name}:{index}" if index else name


def maker(nodes: Nodes, reference: str) -> FileNode:
    """The node that gives a value, or one with no op."""
    return nodes.get(node_name(reference), _NO_NODE)


def alias(name: str, source: str, runs_after: tuple[str, ...] = ()) -> FileNode:
    return FileNode(name, "Identity", (source,), runs_after=runs_after)


def original(nodes: Nodes, reference: str) -> str:
    """The value behind any Identity nodes, which must not form a cycle."""
    while reference in nodes and nodes[reference].op == "Identity" and nodes[reference].inputs:
        reference = nodes[reference].inputs[0]
    return reference


def uses(node: FileNode) -> tuple[str, ...]:
    """Its inputs, and then what its blocks capture."""
    blocks = node.blocks if isinstance(node, Nested) else ()
    return (*node.inputs, *dict.fromkeys(x for block in blocks for x in block.captures))


def follows(node: FileNode) -> tuple[str, ...]:
    return (*uses(node), *node.runs_after)


def reached(
    roots: Iterable[str],
    find: Callable[[str], FileNode | None],
    edges: Callable[[FileNode], Iterable[str]],
) -> dict[str, FileNode]:
    """The nodes behind `roots`. `find` gives a value's node, or None where the walk ends."""
    found: dict[str, FileNode] = {}
    pending = [*roots]
    while pending:
        if node_name(reference := pending.pop()) not in found and (node := find(reference)):
            found[node.name] = node
            pending += edges(node)
    return found


def ancestors(
    nodes: Nodes, roots: Iterable[str], edges: Callable[[FileNode], Iterable[str]] = uses
) -> dict[str, FileNode]:
    return reached(roots, lambda reference: nodes.get(node_name(reference)), edges)


def in_order(nodes: Nodes) -> list[FileNode]:
    """Refuses cycles. Control edges count. A loop's way back, through NextIteration, does not."""
    steps = []
    for name, node in nodes.items():
        earlier = () if node.op == "NextIteration" else map(node_name, follows(node))
        steps.append(Step(node.label, tuple(x for x in earlier if x in nodes), (name,), tuple))
    return [nodes[step.outputs[0]] for step in in_running_order(steps, (), ())]


def without_aliases(block: Block) -> Block:
    """Each value under one name, so that what a loop hands on unchanged can be told by name."""
    sources: dict[str, str] = {}

    def renamed(references: Iterable[str]) -> tuple[str, ...]:
        return tuple(sources.get(x, x) for x in references)

    nodes = {}
    for node in in_order(block.nodes):
        node = nodes[node.name] = replace(node, inputs=renamed(node.inputs))
        passed: Iterable[int] = ()
        if node.op in ("Identity", "IdentityN"):
            passed = range(len(node.inputs[: 1 if node.op == "Identity" else None]))
        elif isinstance(node, Nested) and node.op in LOOPS:
            body = node.blocks[1]
            passed = (i for i, name in enumerate(body.inputs) if body.outputs[i] == name)
        sources.update({output_of(node.name, i): node.inputs[i] for i in passed})
    outputs = renamed(block.outputs)
    return Block(block.inputs, ancestors(nodes, outputs), outputs)
