"""TensorFlow 1's loops, which are cycles in the graph. Each variable goes this way:

    first value -> Enter -> Merge -> Switch -- false --> Exit -> last value
                              ^         | true
                     NextIteration <- the body

The Switches of one loop share a LoopCond, which is computed from the Merges. An Enter with no
Merge brings in a value that stays the same. A loop is found by walking back from its Exits.
"""

from collections.abc import Iterable
from dataclasses import replace

from kernelry.engine.errors import ModelError
from kernelry.formats.limits import refuse_nesting
from kernelry.formats.tfjs.control.blocks import (
    Block,
    Budget,
    Nested,
    Nodes,
    alias,
    ancestors,
    follows,
    in_order,
    maker,
    node_name,
    original,
    output_of,
    reached,
)
from kernelry.formats.tfjs.nodes import FileNode

FRAME_OPS = ("Enter", "Exit", "LoopCond", "NextIteration")


def without_frames(nodes: Nodes, outputs: Iterable[str], budget: Budget) -> dict[str, FileNode]:
    """What `outputs` need, with a While node for each loop."""
    needed = ancestors(nodes, outputs, follows)
    in_order(needed)
    return _Frames(needed, budget).region(outputs, ()).nodes


class _Region:
    """The nodes of one loop, or of none, and the ways into it."""

    def __init__(self) -> None:
        self.nodes: dict[str, FileNode] = {}
        self.enters: list[FileNode] = []
        # For each Merge, its first and its next value.
        self.variables: dict[str, tuple[str, str]] = {}


class _Frames:
    def __init__(self, nodes: Nodes, budget: Budget) -> None:
        self._nodes, self._budget = nodes, budget
        for node in nodes.values():
            count = 2 if node.op == "Switch" else 1
            if node.op in (*FRAME_OPS, "Switch") and len(node.inputs) != count:
                raise ModelError(f"{node.label} has {len(node.inputs)} inputs, but needs {count}.")
        # For each Exit its LoopCond and Merge, and for each LoopCond the Merges that are given out.
        self._exits = {n.name: self._behind(n) for n in nodes.values() if n.op == "Exit"}
        self._results: dict[str, dict[str, int]] = {}
        for test, merge in self._exits.values():
            results = self._results.setdefault(test, {})
            results.setdefault(merge, len(results))

    def _source(self, reference: str) -> FileNode:
        return maker(self._nodes, original(self._nodes, reference))

    def _behind(self, end: FileNode) -> tuple[str, str]:
        switch = self._source(end.inputs[0])
        if switch.op == "Switch" and original(self._nodes, end.inputs[0]) == switch.name:
            merge, test = map(self._source, switch.inputs)
            if test.op == "LoopCond" and self._ways_in(merge):
                return test.name, merge.name
        raise ModelError(
            f"{end.label} ends no loop. It must take output 0 of a Switch "
            "whose inputs are a LoopCond and the Merge of an Enter and a NextIteration."
        )

    def _ways_in(self, node: FileNode) -> list[FileNode]:
        """The Enter and the NextIteration, if it is a loop's Merge."""
        sources = map(self._source, node.inputs if node.op == "Merge" else ())
        ways = sorted(sources, key=lambda source: source.op)
        return ways if [way.op for way in ways] == ["Enter", "NextIteration"] else []

    def region(self, roots: Iterable[str], tests: tuple[str, ...]) -> _Region:
        """`tests` are the LoopConds of the loops around it, with the innermost last."""
        region, loops = _Region(), dict[str, FileNode]()

        def find(reference: str) -> FileNode | None:
            node = loops.get(node_name(reference)) or self._nodes.get(node_name(reference))
            if node is None or (tests and node.op in ("Const", "Placeholder")):
                return None
            if node.op == "Exit":
                test, merge = self._exits[node.name]
                if (name := f"{test} (loop)") not in loops:
                    loops[name] = self._loop(name, (*tests, test))
                return alias(node.name, output_of(name, self._results[test][merge]))
            return self._inside(node, tests[-1] if tests else "", region)

        def edges(node: FileNode) -> Iterable[str]:
            if node.name in region.variables:
                return region.variables[node.name][1:]
            return () if maker(self._nodes, node.name).op == "Enter" else follows(node)

        found = reached(roots, find, edges)
        self._budget.spend(len(found) if tests else 0)
        region.nodes = {name: n for name, n in found.items() if name not in region.variables}
        return region

    def _inside(self, node: FileNode, test: str, region: _Region) -> FileNode:
        """What a node is within the loop of this LoopCond."""
        if test and (ways := self._ways_in(node)):
            region.enters.append(ways[0])
            region.variables[node.name] = ways[0].inputs[0], ways[1].inputs[0]
        elif test and (node.op == "Enter" or node.name == test):
            region.enters += [node] * (node.op == "Enter")
            return alias(node.name, node.inputs[0])
        elif node.op == "Switch" and test and self._source(node.inputs[1]).name == test:
            return replace(node, op="IdentityN", inputs=node.inputs[:1] * 2, attrs={})
        elif node.op in FRAME_OPS:
            raise ModelError(
                f"{node.label} is used outside its loop, or belongs to none. "
                "A value enters a loop by Enter, goes round by a Merge, and leaves by Exit."
            )
        return node

    def _loop(self, name: str, tests: tuple[str, ...]) -> FileNode:
        test = tests[-1]
        if test in tests[:-1]:
            raise ModelError(f"the loop of LoopCond node {test!r} needs its own result.")
        refuse_nesting("its loops nest", len(tests))
        region = self.region([test, *self._results[test]], tests)
        if len(frames := {str(n.attrs.get("frame_name")) for n in region.enters}) > 1:
            raise ModelError(
                f"the loop of LoopCond node {test!r} mixes the frames {', '.join(sorted(frames))}."
            )
        merges = (*dict.fromkeys([*self._results[test], *region.variables]),)
        first, following = zip(*(region.variables[merge] for merge in merges), strict=True)
        blocks = tuple(
            Block(merges, ancestors(region.nodes, outputs, follows), outputs)
            for outputs in ((test,), following)
        )
        runs_after = tuple(x for enter in region.enters for x in enter.runs_after)
        return Nested(name, "While", first, {}, runs_after, blocks)
