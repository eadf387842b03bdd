"""From nodes to steps."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import kernelry.formats.tfjs.importers  # noqa: F401 - fills the table
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.engine.execution.dispatch import as_tuple
from kernelry.formats.limits import MAX_OUTPUTS
from kernelry.formats.program import Step, refuse_unsupported
from kernelry.formats.tfjs.dilation import dilated_convolution
from kernelry.formats.tfjs.nodes import FileNode, narrowed, split_reference
from kernelry.formats.tfjs.registry import IMPORTERS, attributes_of
from kernelry.ops.promotion import cast


def steps_of(
    nodes: Sequence[FileNode], outputs: Iterable[str], faults: Sequence[str] = ()
) -> list[Step]:
    """A step for each node. Refuses all that are unsupported at once, with any other `faults`."""
    counts: Counter[str] = Counter()
    for reference in (*outputs, *(name for node in nodes for name in node.inputs)):
        name, index = split_reference(reference)
        counts[name] = min(max(counts[name], index + 1), MAX_OUTPUTS)
    steps, by_name = [], {node.name: node for node in nodes}
    unsupported: Counter[str] = Counter()
    for node in nodes:
        if (importer := IMPORTERS.get(node.op)) is None:
            unsupported[node.op] += 1
            continue
        count = max(counts[node.name], importer.max_outputs or _declared_outputs(node))
        made = (node.name, *(f"{node.name}:{index}" for index in range(1, count)))
        attrs = attributes_of(node)
        objections = importer.objections(node.inputs, made, attrs)
        unsupported.update(f"{node.op} {why}" for why in objections)
        whole = dilated_convolution(node, by_name)
        inputs, function = whole or (node.inputs, partial(importer.function, **attrs))
        steps.append(Step(node.label, inputs, made, partial(_run, function, count)))
    refuse_unsupported(unsupported, faults)
    return steps


def _declared_outputs(node: FileNode) -> int:
    if node.op in ("IdentityN", "ShapeN"):
        return max(len(node.inputs), 1)
    count = node.attrs.get("num_split", node.attrs.get("num"))
    return min(max(count, 1), MAX_OUTPUTS) if isinstance(count, int) else 1


def _run(function: Callable[..., Any], count: int, *inputs: Tensor) -> list[Tensor]:
    results = as_tuple(function(*inputs))
    if len(results) < count:
        raise ModelError(f"it has {len(results)} outputs, but the graph expects {count}.")
    return [cast(y, narrowed(y.dtype)) for y in results]
