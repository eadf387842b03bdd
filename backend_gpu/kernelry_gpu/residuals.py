"""A graph's nodes as tasks, with each residual Add and its activation inside a product."""

from collections.abc import Iterator
from typing import Any

from kernelry_gpu.kernels import KERNELS, Task
from kernelry_gpu.layout import FLOAT16

_ACTIVATIONS = {
    "Relu": "relu",
    "Relu6": "relu6",
    "Elu": "elu",
    "Sigmoid": "sigmoid",
    "LeakyRelu": "leakyrelu",
}


def tasks_of(graph: Any) -> Iterator[Task]:
    # A folded product runs in the place of its last node, when the other addend surely exists.
    folded: dict[Any, Task] = {}
    absorbed: set[Any] = set()
    for node in reversed(graph.nodes):
        if chain := _chain(graph, node, absorbed):
            absorbed.update(chain)
            folded[chain[-1]] = _as_one(*chain)
    for node in graph.nodes:
        if node in folded:
            yield folded[node]
        elif node not in absorbed:
            yield Task.of_node(node)


def _chain(graph: Any, node: Any, absorbed: set[Any]) -> list[Any]:
    """The product `node`, the Add that alone uses it, and the activation that alone uses that."""
    if KERNELS[node.op].weights is None or node.attrs.get("activation", "linear") != "linear":
        return []
    add = graph.sole_consumer(node.output)
    if add is None or add.op != "Add" or add in absorbed or node.output.dtype == FLOAT16:
        return []
    if any(value.shape != node.output.shape for value in add.operands()):
        return []
    after = graph.sole_consumer(add.output)
    return [node, add, after] if after is not None and after.op in _ACTIVATIONS else [node, add]


def _as_one(product: Any, add: Any, activation: Any = None) -> Task:
    residual = next(value for value in add.operands() if value is not product.output)
    attrs = dict(product.attrs)
    if activation is not None:
        attrs["activation"] = _ACTIVATIONS[activation.op]
        attrs["leakyrelu_alpha"] = activation.attrs.get("alpha", 0.0)
    inputs = {**product.inputs, "residual": residual}
    return Task(product.op, inputs, attrs, (activation or add).output)
