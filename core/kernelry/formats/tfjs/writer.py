"""From a graph to model.json and its weights."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from kernelry.engine.data.dtypes import Array
from kernelry.engine.errors import ModelError
from kernelry.formats.shrinking import learned_weights, shrunk
from kernelry.formats.tfjs.adaptation import adapted
from kernelry.formats.tfjs.nodes import (
    ORIGINAL_NAMES,
    FileNode,
    encode_node,
    encode_shape,
    encode_type,
    value_name,
)
from kernelry.formats.tfjs.spelling import Draft, spelt
from kernelry.graph.ir import Graph, Value

# In userDefinedMetadata: a key for each output, under which `predict` returns it.
_OUTPUT_KEYS = "structuredOutputKeys"
_INTEGER = re.compile("0|[1-9][0-9]{0,9}")


def write_tfjs(
    graph: Graph,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    quantize: str | None = None,
    metadata: object = None,
) -> tuple[dict[str, Any], list[Array]]:
    """The JSON, with no paths of shards yet, and the weights as they are stored.

    `inputs` and `outputs` give each name its key in the signature, in the graph's order.
    `metadata` is the source's userDefinedMetadata.
    """
    graph = adapted(graph)
    own = _node_names([*inputs, *outputs])
    draft = Draft(set(own.values()))
    for name, value in zip(inputs, graph.inputs, strict=True):
        attrs = {"dtype": value.dtype, "shape": value.shape}
        draft.nodes.append(FileNode(own[name], "Placeholder", (), attrs))
        draft.names[value] = own[name]
    _add_nodes(draft, graph)
    for name, value in zip(outputs, graph.outputs, strict=True):
        if name not in inputs:
            draft.nodes.append(FileNode(own[name], "Identity", (draft.reference(value),)))
    learned = {draft.names.get(value) for value in learned_weights(graph, quantize)}
    stored = [
        _stored(name, array, quantize if name in learned else None)
        for name, array in draft.weights.items()
    ]
    document = {
        "format": "graph-model",
        "signature": {
            "inputs": _ports(inputs, own, graph.inputs),
            "outputs": _ports(outputs, own, graph.outputs),
        },
        "modelTopology": {"node": list(map(encode_node, draft.nodes)), "versions": {}},
        "weightsManifest": [{"paths": [], "weights": [entry for entry, _ in stored]}],
    }
    extra = _still_true(metadata, len(outputs))
    if renamed := {node: name for name, node in own.items() if node != name}:
        extra[ORIGINAL_NAMES] = renamed
    if extra:
        document["userDefinedMetadata"] = extra
    return document, [array for _, array in stored]


def _still_true(metadata: object, output_count: int) -> dict[str, Any]:
    """The metadata, without what describes the source's inputs and outputs."""
    given = metadata if isinstance(metadata, dict) else {}
    stale = {"signature", ORIGINAL_NAMES}
    if not isinstance(keys := given.get(_OUTPUT_KEYS), list) or len(keys) != output_count:
        stale.add(_OUTPUT_KEYS)
    return {key: value for key, value in given.items() if key not in stale}


def _node_names(names: Sequence[str]) -> dict[str, str]:
    """In a node's name, a colon would pick an output and a caret would mark an ordering."""
    own, taken = {}, set(names)
    for name in dict.fromkeys(names):
        node = value_name(name).replace(":", "_").replace("^", "_")
        while node != name and (node in taken or not node):
            node += "_"
        own[name] = node
        taken.add(node)
    return own


def _add_nodes(draft: Draft, graph: Graph) -> None:
    lacking: Counter[str] = Counter()
    for node in graph.nodes:
        name = spelt(draft, node)
        if name is None:
            dtype = next(node.operands(), node.output).dtype
            lacking[node.op if dtype.kind == "f" else f"{node.op} of {dtype}"] += 1
        draft.names.update(dict.fromkeys(node.outputs, name or node.op))
    if lacking:
        listed = (f"{op} ({n} node{'s' * (n > 1)})" for op, n in sorted(lacking.items()))
        raise ModelError(f"it uses ops that cannot be written for TF.js: {', '.join(listed)}.")


def _order_keeping(keys: Mapping[str, str]) -> Mapping[str, str]:
    """JavaScript lists an object's integer keys first, ascending, and `predict` goes by that list.

    A key that is not its node's name stays, since callers could reach it in no other way.
    """
    given = list(keys.values())
    integers = sorted(filter(_INTEGER.fullmatch, given), key=int)
    if given[: len(integers)] == integers:
        return keys
    result = dict(keys)
    for name in integers:
        if keys.get(name) == name:
            result[name] = f"{name}:0"
            while result[name] in given:
                result[name] += "_"
    return result


def _ports(keys: Mapping[str, str], own: Mapping[str, str], values: Sequence[Value]) -> Any:
    return {
        key: {
            "name": f"{own[name]}:0",
            "dtype": encode_type(value.dtype),
            "tensorShape": encode_shape(value.shape),
        }
        for (name, key), value in zip(_order_keeping(keys).items(), values, strict=True)
    }


def _stored(name: str, array: Array, quantize: str | None) -> tuple[dict[str, Any], Array]:
    entry = {"name": name, "shape": list(array.shape), "dtype": array.dtype.name}
    if (small := shrunk(array, quantize)) is None:
        return entry, array
    line = dict(zip(("scale", "min"), small[1] or (), strict=False))
    return entry | {"quantization": {"dtype": quantize, **line}}, small[0]
