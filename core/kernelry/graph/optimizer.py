"""Running passes over a graph."""

from collections.abc import Callable, Sequence

from kernelry.graph.ir import Graph
from kernelry.graph.passes.fold_constants import fold_constants
from kernelry.graph.passes.remove_dead import remove_dead
from kernelry.ops.arguments import one_of

Pass = Callable[[Graph], Graph]
PASSES: dict[str, Pass] = {each.__name__: each for each in (fold_constants, remove_dead)}


def optimize(graph: Graph, passes: Sequence[str | Pass] | None = None) -> Graph:
    """A new graph that computes the same. Each pass is a name or a function of a graph."""
    for each in PASSES if passes is None else passes:
        graph = (each if callable(each) else PASSES[one_of("optimize", "pass", each, PASSES)])(
            graph
        )
    return graph
