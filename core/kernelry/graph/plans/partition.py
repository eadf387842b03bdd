"""Ordering nodes into the fewest runs that their dependencies allow.

    a = Exp(x);  b = Sort(y);  c = Tanh(a);  d = Add(b, c)      where all but Sort are compiled
    in order        [Exp]  Sort  [Tanh Add]
    by dependency   Sort  [Exp Tanh Add]

A run takes every node of its place that is ready, also ahead of the node's turn. What such nodes
make must wait in memory, so a run ends early rather than let that grow without bound: the blocks
of a long attention would all be held at once.
"""

from collections import Counter
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import groupby

from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.plans.placement import Place

# What may wait: this many bytes, or this many of the graph's largest value.
_WAITING_BYTES, _WAITING_VALUES = 1 << 26, 4


def partition(graph: Graph, places: Sequence[Place]) -> list[tuple[Place, list[Node]]]:
    nodes = graph.nodes
    if len(set(places)) <= 1:
        return [(places[0], list(nodes))] if nodes else []
    maker = {value: i for i, node in enumerate(nodes) for value in node.outputs}
    sources = [{maker[v] for v in node.operands() if v in maker} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for i, own in enumerate(sources):
        for source in own:
            readers[source].append(i)
    run_of, early = _earliest_runs(graph, places, sources, readers)
    _put_off(nodes, places, sources, readers, run_of, early)
    order = sorted(range(len(nodes)), key=run_of.__getitem__)
    return [
        (place, [nodes[i] for i in sorted(run)])
        for place, run in groupby(order, places.__getitem__)
    ]


def _earliest_runs(
    graph: Graph, places: Sequence[Place], sources: list[set[int]], readers: list[list[int]]
) -> tuple[list[int], set[int]]:
    """The number of each node's run, and the nodes that go ahead of their turn."""
    nodes = graph.nodes
    largest = max(value.spec.nbytes for node in nodes for value in node.outputs)
    room = max(_WAITING_BYTES, _WAITING_VALUES * largest)
    missing, uses = [len(own) for own in sources], Counter(x for n in nodes for x in n.operands())
    ready: dict[Place, list[int]] = {place: [] for place in Place}
    for i in range(len(nodes)):
        if not missing[i]:
            ready[places[i]].append(i)
    run_of, early, waiting = [-1] * len(nodes), set(), set[Value]()
    turn = run = 0

    def can_go(place: Place) -> bool:
        return bool(ready[place]) and (ready[place][0] == turn or room > 0)

    while turn < len(nodes):
        # Whatever goes before a compiled run lets it take more.
        place = next(filter(can_go, (Place.DISPATCHED, Place.HOST, Place.COMPILED)))
        while can_go(place):
            node = nodes[i := heappop(ready[place])]
            run_of[i] = run
            if i != turn:
                early.add(i)
                waiting.update(made := [value for value in node.outputs if uses[value]])
                room -= sum(value.spec.nbytes for value in made)
            for value in node.operands():
                uses[value] -= 1
                if not uses[value] and value in waiting:
                    room += value.spec.nbytes
            for reader in readers[i]:
                missing[reader] -= 1
                if not missing[reader]:
                    heappush(ready[places[reader]], reader)
            while turn < len(nodes) and run_of[turn] >= 0:
                turn += 1
        run += 1
    return run_of, early


def _put_off(
    nodes: Sequence[Node],
    places: Sequence[Place],
    sources: list[set[int]],
    readers: list[list[int]],
    run_of: list[int],
    early: set[int],
) -> None:
    """An early node that can fuse with nothing before it goes as late as its readers allow."""
    loose: set[int] = set()
    for i in sorted(early):
        grows = all(x.size < nodes[i].output.size for x in nodes[i].operands())
        if grows or all(j in loose or run_of[j] != run_of[i] for j in sources[i]):
            loose.add(i)
    place_of = dict(zip(run_of, places, strict=True))
    for i in sorted(loose, reverse=True):
        run = min((run_of[reader] for reader in readers[i]), default=run_of[i])
        while place_of[run] is not places[i]:
            run -= 1
        run_of[i] = run
