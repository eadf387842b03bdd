"""TensorFlow 1's branches. A Switch gives a value on one side only, and a Merge takes what comes.

    s = Switch(x, p)        `s` exists if p is false, and `s:1` if it is true
    a = Neg(s:1)            so this exists if p is true: that is its guard
    y = Merge(s, a)         becomes If(p), whose blocks hold the nodes that p guards

A node's guard is the union of its inputs', control edges included. A Merge's is what its inputs'
have in common. The Merges that one predicate decides share an If, unless one needs another.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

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
    node_name,
    original,
    output_of,
    reached,
    uses,
    without_aliases,
)
from kernelry.formats.tfjs.control.frames import without_frames
from kernelry.formats.tfjs.nodes import FileNode, split_reference

# Predicates, each with the value that it must have.
Guard: TypeAlias = frozenset[tuple[str, bool]]


def structured(
    nodes: Nodes, outputs: Sequence[str], budget: Budget, depth: int = 0
) -> dict[str, FileNode]:
    """What `outputs` need, with While and If nodes in place of frames and Merges, at any depth."""
    nodes = without_frames(nodes, outputs, budget)
    # One predicate may go by several names.
    for node in [node for node in nodes.values() if node.op == "Switch"]:
        x, predicate = node.inputs
        runs_after = (*node.runs_after, node_name(predicate))
        nodes[node.name] = replace(
            node, inputs=(x, original(nodes, predicate)), runs_after=runs_after
        )
    return _Scope(nodes, frozenset(), budget, depth).needed_for(outputs)


def _can_hold(guard: Guard) -> bool:
    return not any((predicate, not side) in guard for predicate, side in guard)


class _Scope:
    """Nodes that run only where `known` holds."""

    def __init__(self, nodes: Nodes, known: Guard, budget: Budget, depth: int) -> None:
        refuse_nesting("its loops and branches nest", depth)
        budget.spend(len(nodes) if depth else 0)
        self._nodes, self._known, self._budget, self._depth = nodes, known, budget, depth
        self._guards: dict[str, Guard] = {}
        # How many of this scope's own Merges lie on the way to each node.
        self._levels: dict[str, int] = {}
        for node in in_order(nodes):
            earlier = follows(node)
            # A control edge from a Switch is from neither side.
            waits = (self._guards.get(node_name(x), known) for x in node.runs_after)
            guard = known.union(*map(self._guard, uses(node)), *waits)
            if node.op == "Merge" and (live := self._live(node, known)):
                guard = frozenset.intersection(*map(self._guard, live))
            refuse_nesting("its branches nest", len(guard) // 2)
            self._guards[node.name] = guard
            level = max((self._levels.get(node_name(x), 0) for x in earlier), default=0)
            self._levels[node.name] = level + (node.op == "Merge" and guard == known)
        self._places = {name: place for place, name in enumerate(self._guards)}

    def _guard(self, reference: str) -> Guard:
        name, index = split_reference(reference)
        if name not in self._guards:
            return self._known
        if (node := self._nodes[name]).op == "Switch":
            return self._guards[name] | {(node.inputs[1], index > 0)}
        return self._guards[name]

    def _live(self, merge: FileNode, known: Guard) -> list[str]:
        return [x for x in merge.inputs if _can_hold(self._guard(x) | known)]

    def _decider(self, merge: FileNode) -> str:
        """The outermost predicate that guards some of its inputs only, or "" if there is none."""
        guards = map(self._guard, self._live(merge, self._known))
        open_ = {predicate for guard in guards for predicate, _ in guard - self._guards[merge.name]}
        return min(open_, key=lambda x: (self._places.get(node_name(x), -1), x), default="")

    def needed_for(self, outputs: Sequence[str]) -> dict[str, FileNode]:
        groups: dict[tuple[str, int], list[FileNode]] = {}
        for node in ancestors(self._nodes, outputs).values():
            if node.op == "Merge" and self._guards[node.name] == self._known:
                groups.setdefault((self._decider(node), self._levels[node.name]), []).append(node)
        made: dict[str, FileNode] = {}

        def find(reference: str) -> FileNode | None:
            node = made.get(name := node_name(reference)) or self._nodes.get(name)
            if node is None or name in made:
                return node
            if node.op != "Merge":
                return self._converted(node)
            if not (predicate := self._decider(node)):
                live = self._live(node, self._known)
                return alias(name, live[0]) if live else FileNode(name, "Merge")
            is_own = self._guards[name] == self._known
            merges = groups.get((predicate, self._levels[name]), ()) if is_own else ()
            made.update(self._branch(predicate, merges if node in merges else [node]))
            return made[name]

        return reached(outputs, find, uses)

    def _converted(self, node: FileNode) -> FileNode:
        if node.op == "Switch" and node.inputs[1] in dict(self._known):
            return FileNode(node.name, "IdentityN", node.inputs[:1] * 2)
        if isinstance(node, Nested):
            blocks = (
                replace(b, nodes=structured(b.nodes, b.outputs, self._budget, self._depth + 1))
                for b in node.blocks
            )
            return replace(node, blocks=(*map(without_aliases, blocks),))
        return node

    def _branch(self, predicate: str, merges: Sequence[FileNode]) -> dict[str, FileNode]:
        """An If, and the Merges as its results."""
        name = f"{merges[0].name} (branch)"
        blocks = tuple(self._side(merges, predicate, side) for side in (True, False))
        results = {m.name: alias(m.name, output_of(name, i)) for i, m in enumerate(merges)}
        return {name: Nested(name, "If", (predicate,), blocks=blocks), **results}

    def _side(self, merges: Sequence[FileNode], predicate: str, side: bool) -> Block:
        around = self._guards[merges[0].name]
        known = around | {(predicate, side)}
        ends = {}
        for merge in merges:
            # An input that nothing guards stands for the side that the others leave.
            live = sorted(self._live(merge, known), key=lambda x: self._guard(x) == around)
            name = f"{merge.name} (if {side})"
            ends[name] = FileNode(name, "Merge", (*live,))

        def guarded(reference: str) -> FileNode | None:
            if reference in ends:
                return ends[reference]
            return None if self._guard(reference) <= around else self._nodes[node_name(reference)]

        def edges(node: FileNode) -> Iterable[str]:
            waits = (x for x in node.runs_after if not self._guards.get(x, around) <= around)
            return (*uses(node), *waits)

        scope = _Scope(reached(ends, guarded, edges), known, self._budget, self._depth + 1)
        return without_aliases(Block((), scope.needed_for([*ends]), (*ends,)))
