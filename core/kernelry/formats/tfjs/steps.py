"""From nodes to steps."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import kernelry.formats.tfjs.importers  # noqa: F401 - fills the table
from kernelry.engine.errors import ModelError
from kernelry.engine.execution.dispatch import as_tuple
from kernelry.formats.limits import MAX_OUTPUTS
from kernelry.formats.program import Container, Step, in_running_order, refuse_unsupported
from kernelry.formats.tfjs.control.blocks import LOOPS, Nested, output_of, uses
from kernelry.formats.tfjs.control.bodies import Body
from kernelry.formats.tfjs.control.running import branch, loop
from kernelry.formats.tfjs.dilation import dilated_convolution
from kernelry.formats.tfjs.nodes import FileNode, narrowed, split_reference
from kernelry.formats.tfjs.registry import IMPORTERS, attributes_of
from kernelry.ops.promotion import cast

# How the names of the ops begin that may be given a list.
_TAKING_CONTAINERS = (
    "Identity",
    "Snapshot",
    "Switch",
    "TensorArray",
    "TensorList",
    "EmptyTensorList",
)


def steps_of(
    nodes: Sequence[FileNode], outputs: Iterable[str], faults: Sequence[str] = ()
) -> list[Step]:
    """A step for each node. Refuses all that are unsupported at once, with any other `faults`."""
    unsupported: Counter[str] = Counter()
    steps = _steps(nodes, outputs, unsupported)
    refuse_unsupported(unsupported, faults)
    return steps


def _steps(
    nodes: Sequence[FileNode], outputs: Iterable[str], unsupported: Counter[str]
) -> list[Step]:
    counts: Counter[str] = Counter()
    for reference in (*outputs, *(name for node in nodes for name in uses(node))):
        name, index = split_reference(reference)
        counts[name] = min(max(counts[name], index + 1), MAX_OUTPUTS)
    steps, by_name = [], {node.name: node for node in nodes}
    for node in nodes:
        if isinstance(node, Nested):
            steps.append(_nested(node, unsupported))
            continue
        if (importer := IMPORTERS.get(node.op)) is None:
            unsupported[node.op] += 1
            continue
        count = max(counts[node.name], importer.max_outputs or _declared_outputs(node))
        made = tuple(output_of(node.name, index) for index in range(count))
        attrs = attributes_of(node)
        objections = importer.objections(node.inputs, made, attrs)
        unsupported.update(f"{node.op} {why}" for why in objections)
        whole = dilated_convolution(node, by_name)
        inputs, function = whole or (node.inputs, partial(importer.function, **attrs))
        takes_any = node.op.startswith(_TAKING_CONTAINERS)
        steps.append(Step(node.label, inputs, made, partial(_run, function, count, takes_any)))
    return steps


def _nested(node: Nested, unsupported: Counter[str]) -> Step:
    """What its blocks capture become further inputs."""
    bodies = []
    for block in node.blocks:
        steps = _steps([*block.nodes.values()], block.outputs, unsupported)
        if not unsupported:
            steps = in_running_order(steps, {*block.inputs, *block.captures}, block.outputs)
        bodies.append(Body(block, steps))
    run: Callable[..., list[Any]] = loop if node.op in LOOPS else branch
    inputs, own = uses(node), len(node.inputs)

    def function(*given: Any) -> list[Any]:
        return run(*bodies, dict(zip(inputs[own:], given[own:], strict=True)), *given[:own])

    made = tuple(output_of(node.name, index) for index in range(len(node.blocks[1].outputs)))
    return Step(node.label, inputs, made, function)


def _declared_outputs(node: FileNode) -> int:
    if node.op in ("IdentityN", "ShapeN"):
        return max(len(node.inputs), 1)
    count = node.attrs.get("num_split", node.attrs.get("num"))
    return min(max(count, 1), MAX_OUTPUTS) if isinstance(count, int) else 1


def _run(function: Callable[..., Any], count: int, takes_any: bool, *inputs: Any) -> list[Any]:
    for x in () if takes_any else inputs:
        if isinstance(x, Container):
            raise ModelError(f"it takes tensors, but is given {x}.")
    returned = function(*inputs)
    results = [returned] if isinstance(returned, Container) else as_tuple(returned)
    if len(results) < count:
        raise ModelError(f"it has {len(results)} outputs, but the graph expects {count}.")
    return [y if isinstance(y, Container) else cast(y, narrowed(y.dtype)) for y in results]
