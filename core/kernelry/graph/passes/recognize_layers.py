"""Replace a spelt-out layer norm, RMS norm, GELU or attention by its kernel."""

from collections.abc import Callable

from kernelry.graph.ir import Graph, Node
from kernelry.graph.rewriting import replace_matches
from kernelry.graph.spellings.attention import attention_around
from kernelry.graph.spellings.backends import worth_naming
from kernelry.graph.spellings.gelu import GATES, gelu_around
from kernelry.graph.spellings.norms import norm_around
from kernelry.graph.spellings.spelling import Spelling

# Each search starts from a node that every spelling of its layer has, and few other things do.
_SEARCHES: dict[str, Callable[[Graph, Node], Spelling | None]] = {
    **dict.fromkeys(GATES, gelu_around),
    **dict.fromkeys(("Sqrt", "Pow"), norm_around),
    **dict.fromkeys(("Softmax", "Exp"), attention_around),
}


def recognize_layers(graph: Graph) -> Graph:
    starts = (n for n in graph.nodes if n.op in _SEARCHES and n.output.dtype.kind == "f")
    found = [spelling for node in starts if (spelling := _SEARCHES[node.op](graph, node))]
    if not found:
        return graph
    return replace_matches(graph, {each.last: each.named for each in worth_naming(graph, found)})
