"""What gpu fuses: a product, the Add of a residual, and an activation.

A formula of any ops would need a program of its own, and a build takes a second on PoCL. These
three are what every product's program can do already.
"""

from collections.abc import Iterator

from typing_extensions import override

from kernelry.graph import ACTIVATIONS, Graph, Node, Region, RegionPolicy, find_regions
from kernelry_gpu.kernels import KERNELS, Task
from kernelry_gpu.layout import FLOAT16

# Prelu's slopes may have any shape, and the epilogue takes one for each channel.
_ACTIVATION_OF = {op: name for name, op in ACTIVATIONS.items() if op not in (None, "Prelu")}


class ResidualPolicy(RegionPolicy):
    @override
    def role(self, node: Node) -> str:
        # Between launches float16 is rounded, and in an epilogue it would not be.
        if node.output.dtype == FLOAT16:
            return "opaque"
        if KERNELS[str(node.op)].weights and node.attrs.get("activation", "linear") == "linear":
            return "anchor"
        return "elementwise" if node.op == "Add" or node.op in _ACTIVATION_OF else "opaque"

    @override
    def accepts(self, region: Region) -> bool:
        """A region grows from its end, so it is a formula until its product joins."""
        add, *rest = region.nodes[1:] if region.kind == "anchored" else region.nodes
        if add.op != "Add" or len(rest) > 1 or any(node.op == "Add" for node in rest):
            return False
        a, b = add.operands()
        return a is not b and a.shape == b.shape


def tasks_of(graph: Graph) -> Iterator[Task]:
    for region in find_regions(graph, ResidualPolicy()):
        if region.kind == "anchored" and len(region.nodes) > 1:
            yield _as_one(*region.nodes)
        else:
            yield from map(Task.of_node, region.nodes)


def _as_one(product: Node, add: Node, activation: Node | None = None) -> Task:
    residual = next(value for value in add.operands() if value is not product.output)
    attrs = dict(product.attrs)
    if activation is not None:
        attrs["activation"] = _ACTIVATION_OF[activation.op]
        attrs["leakyrelu_alpha"] = activation.attrs.get("alpha", 0.0)
    inputs = {**product.inputs, "residual": residual}
    return Task(product.op, inputs, attrs, (activation or add).output)
