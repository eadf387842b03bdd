"""Whether the backend in use would lose by a layer's name.

Where a layer has no kernel, a plan inlines its decomposition, which is one spelling of many: it
has `x * x` where a model had `Square`, and a sigmoid where that had `Pow` and `Tanh`. So a
spelling stays as it is if a kernel that a device or a user has for it would go unused.
"""

from collections.abc import Iterable, Iterator

from kernelry.engine.data.dims import Dim
from kernelry.engine.data.dtypes import float16
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.routing import forward_chain, native_kernel
from kernelry.engine.registry.backends import current_device, entry_of
from kernelry.engine.registry.kernels import kernels_for
from kernelry.engine.registry.ops import op_named
from kernelry.graph.ir import Graph, Node
from kernelry.graph.passes.collapse_batch_norm import collapse_batch_norm
from kernelry.graph.passes.fuse import fuse
from kernelry.graph.passes.inline import pieces_of
from kernelry.graph.rewriting import Rewriter
from kernelry.graph.spellings.spelling import Spelling
from kernelry.graph.spellings.views import MOVES
from kernelry.graph.substitution import substituted
from kernelry.graph.support import can_compile, is_users, request_of


def worth_naming(graph: Graph, spellings: list[Spelling]) -> Iterator[Spelling]:
    device = current_device()
    chain = [device, *forward_chain(device)]
    tables = (entry_of(each.name).kernels.values() for each in chain)
    has_overrides = any(k.overrides for table in tables for kernels in table for k in kernels)
    verdicts: dict[str, bool] = {}
    places: dict[Node, int] = {}
    for spelling in spellings:
        is_plain = not has_overrides and spelling.last.output.dtype != float16
        if is_plain and kernels_for(spelling.kernel, device.name):
            yield spelling
            continue
        places = places or {node: i for i, node in enumerate(graph.nodes)}
        nodes = sorted(spelling.nodes, key=places.__getitem__)
        spelt = _with_numbers(nodes)
        key = repr([(node.op, node.attrs, [*node.operands()]) for node in spelt.nodes])
        if key not in verdicts:
            verdicts[key] = _loses_nothing(spelling, spelt, chain)
        if verdicts[key]:
            yield spelling


def _loses_nothing(spelling: Spelling, spelt: Graph, chain: list[Device]) -> bool:
    new, device = Rewriter(), chain[0]
    with new.recording():
        spelling.named(new)
    # On constants alone it has been folded.
    for layer in _with_numbers([n for n in new.nodes if n.op is spelling.kernel]).nodes:
        kernel = native_kernel(request_of(layer), device)
        if kernel and not kernel.replaceable:
            return True
        # A layer widens float16, and so rounds otherwise: only for a backend that asks for it.
        if layer.output.dtype == float16 and not can_compile(layer, device):
            return False
        before = [*spelt.nodes, *collapse_batch_norm(fuse(spelt)).nodes]
        users = _users(before, chain)
        if not users and _takes(layer, device):
            return True
        options = (pieces_of(layer, parts) for parts in op_named(layer.op).decompositions)
        after = [pieces.nodes for pieces in options if pieces]
        # A plan takes the first decomposition that has a user's kernel.
        after = [nodes for nodes in after if _users(nodes, chain)][:1] or after
        return any(
            users <= _users(nodes, chain) and _stays_native(before, nodes, device)
            for nodes in after
        )
    return True


def _stays_native(before: Iterable[Node], after: Iterable[Node], device: Device) -> bool:
    (had, lacked), (has, lacks) = (_by_place(nodes, device) for nodes in (before, after))
    return not lacks or (bool(lacked) and had <= has and had.isdisjoint(lacks - lacked))


def _by_place(nodes: Iterable[Node], device: Device) -> tuple[set[str], set[str]]:
    """The ops that the device takes, and those that it leaves."""
    taken, left = set[str](), set[str]()
    for node in nodes:
        if not _takes(node, device):
            left.add(node.op)
        elif node.op not in MOVES:
            taken.add(node.op)
    return taken, left


def _takes(node: Node, device: Device) -> bool:
    return can_compile(node, device) or native_kernel(request_of(node), device) is not None


def _users(nodes: Iterable[Node], chain: list[Device]) -> set[str]:
    computing = (node for node in nodes if node.op not in MOVES)
    return {node.op for node in computing if any(is_users(node, device) for device in chain)}


def _with_numbers(nodes: list[Node]) -> Graph:
    """These nodes at the hints of their lengths. Either verdict gives right results at others."""
    made = {value for node in nodes for value in node.outputs}
    used = dict.fromkeys(value for node in nodes for value in node.operands())
    inputs = [value for value in used if not (value.is_constant or value in made)]
    graph = Graph(inputs, nodes, [node.output for node in nodes[-1:]])
    return substituted(graph, Dim.hint, fold=False)
