"""From model.json to a program."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kernelry.engine.data.conversion import borrow
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weights import Overflow, Weight
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import MAX_NESTING, refuse_nesting
from kernelry.formats.program import Program, Source, Step, TensorInfo, in_running_order
from kernelry.formats.tfjs.control.blocks import (
    Nodes,
    ancestors,
    follows,
    in_order,
    maker,
    node_name,
)
from kernelry.formats.tfjs.control.structure import CONTROL_OPS, with_blocks
from kernelry.formats.tfjs.nodes import (
    ORIGINAL_NAMES,
    WEIGHT,
    FileNode,
    decode_nodes,
    decode_shape,
    decode_type,
    is_layers_model,
    value_name,
)
from kernelry.formats.tfjs.shards import grids_of, read_weights
from kernelry.formats.tfjs.steps import steps_of

_METADATA = ("format", "generatedBy", "convertedBy", "userDefinedMetadata")
_WITHOUT_RESULTS = ("NoOp", "Assert", "TensorArrayCloseV3")
_SPARE_PARTS = ("Switch", "Enter", "NextIteration", "LoopCond")


class _Port(NamedTuple):
    """An entry of the signature."""

    key: str
    info: TensorInfo


def read_tfjs(text: bytes, model_file: Path | None) -> Program:
    """The shards are looked for beside `model_file`."""

    def weights(manifest: Any) -> dict[str, Tensor | None]:
        arrays = read_weights(manifest, model_file)
        # As views of their shards' bytes, none could leave memory before all did.
        return {name: x if x is None else borrow("load", x.copy()) for name, x in arrays.items()}

    return _read(text, weights)


def read_again(document: bytes, weights: Mapping[str, Tensor]) -> Program:
    """The program whose `source` had these."""
    return _read(document, lambda _: weights)


def _read(text: bytes, weights_of: Callable[[Any], Mapping[str, Tensor | None]]) -> Program:
    document = _parsed(text)
    nodes = _nodes(document)
    try:
        extra = document.get("userDefinedMetadata")
        extra = extra if isinstance(extra, dict) else {}
        signature = extra.get("signature") or document.get("signature") or {}
        inputs, outputs = (_ports(signature, half) for half in ("inputs", "outputs"))
        names = {str(old): str(new) for old, new in extra.get(ORIGINAL_NAMES, {}).items()}
    except ModelError:
        raise
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise ModelError(f"its signature is damaged: {error}.") from None
    wanted = _unique(port.info for port in outputs) or _ends(nodes)
    if not wanted:
        steps_of([node for node in nodes.values() if node.inputs], ())
        in_order(nodes)
        raise ModelError("its graph has no outputs.")
    overflow = Overflow()
    given, grids = weights_of(manifest := document.get("weightsManifest")), grids_of(manifest)
    arrays = {
        name: x
        if x is None
        else Tensor(Weight(x._storage.peek(), overflow, grid=grids.get(name)), x.device)
        for name, x in given.items()
    }
    fed = {port.info.name: port.info for port in inputs}
    # What an input would be computed from is not needed.
    cut = nodes | {name: FileNode(name, "Placeholder") for name in fed if name in nodes}
    roots = [*(info.name for info in wanted), *fed]
    inputs_as_given = {name: nodes[name] for name in fed if name in nodes}
    needed = _in_file_order(nodes, ancestors(cut, roots))
    if any(node.op in CONTROL_OPS for node in needed.values()):
        library = document["modelTopology"].get("library")
        nodes = needed = _in_file_order(nodes, with_blocks(cut, roots, library))
    needed |= inputs_as_given
    try:
        program = _program(nodes, needed, arrays, fed, wanted)
    except ModelError:
        if nodes is needed:
            raise
        # As in TF.js, a node that no output needs may be of any kind.
        program = _program(needed, needed, arrays, fed, wanted)
    # With no signature, a cycle could hide the very nodes that were meant as outputs.
    in_order(ancestors(cut, roots, follows) if outputs else cut)
    program = replace(program, metadata={k: document[k] for k in _METADATA if document.get(k)})
    numeric = {name: x for name, x in arrays.items() if x is not None}
    program = replace(program, source=Source("tfjs", text, numeric))
    return _with_aliases(_renamed(program, names) if names else program, inputs, outputs, names)


def _parsed(text: bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
        depth = _depth(document)
    except RecursionError:
        document, depth = None, MAX_NESTING + 1
    except ValueError as error:
        raise ModelError(
            f"it is not valid JSON, so it was cut off or is damaged ({error}). Copy it again."
        ) from None
    refuse_nesting("its JSON nests", depth)
    if not isinstance(document, dict):
        raise ModelError("it is JSON, but not a TF.js model. Pass the model.json of one.")
    return document


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if type(each) in (dict, list)]:
        level = [x for each in level for x in (each.values() if type(each) is dict else each)]
        depth += 1
    return depth


def _nodes(document: Mapping[str, Any]) -> dict[str, FileNode]:
    topology = document.get("modelTopology")
    if not isinstance(topology, dict):
        raise ModelError(
            "it is JSON, but has no modelTopology. Pass the model.json of a TF.js graph model."
        )
    if is_layers_model(document):
        raise ModelError(
            "it is a TF.js layers model, and only graph models are read. Convert it with: "
            "tensorflowjs_converter --input_format tfjs_layers_model "
            "--output_format tfjs_graph_model model.json FOLDER"
        )
    if not isinstance(topology.get("node"), list):
        raise ModelError("its modelTopology has no list of nodes. Convert the model again.")
    return decode_nodes(topology["node"])


def _ports(signature: Any, half: str) -> list[_Port]:
    ports = []
    for key, entry in (signature.get(half) or {}).items():
        shape, dtype = entry.get("tensorShape"), entry.get("dtype")
        name = value_name(entry.get("name") or key)
        # An entry with no dimensions is written for unknown ranks as well as for scalars.
        lengths = (decode_shape(shape) or None) if shape else None
        known = None if dtype is None else decode_type(dtype)
        ports.append(
            _Port(key, TensorInfo(name, lengths, None if isinstance(known, str) else known))
        )
    return ports


def _unique(infos: Iterable[TensorInfo]) -> list[TensorInfo]:
    return list({info.name: info for info in infos}.values())


def _ends(nodes: Mapping[str, FileNode]) -> list[TensorInfo]:
    """The nodes that nothing consumes, but for the spare parts of loops and branches."""
    used = {node_name(x) for node in nodes.values() for x in follows(node)}
    ends = [n for n in nodes.values() if n.name not in used and n.op not in _WITHOUT_RESULTS]

    def is_spare(node: FileNode) -> bool:
        source = maker(nodes, node.inputs[0]) if node.op == "Identity" and node.inputs else node
        return source.op in _SPARE_PARTS

    results = [node for node in ends if not is_spare(node)] or ends
    return [TensorInfo(node.name, None, None) for node in results]


def _in_file_order(nodes: Nodes, some: Nodes) -> dict[str, FileNode]:
    return {name: some[name] for name in (*nodes, *some) if name in some}


def _program(
    nodes: Mapping[str, FileNode],
    needed: Mapping[str, FileNode],
    arrays: Mapping[str, Tensor | None],
    fed: Mapping[str, TensorInfo],
    outputs: Sequence[TensorInfo],
) -> Program:
    for name in sorted(fed.keys() - nodes.keys()):
        raise ModelError(f"its signature lists the input {name!r}, which is not a node.")
    computed, infos = [], dict(fed)
    sources: dict[str, str] = {}
    for name, node in nodes.items():
        default = nodes.get(node.inputs[0]) if node.inputs else None
        if node.op == "Const":
            sources[name] = node.attrs.get(WEIGHT, name)
        elif node.op == "PlaceholderWithDefault" and default and default.op == "Const":
            sources[name], infos[name] = default.name, _input(node, fed.get(name))
        elif node.op == "Placeholder" and name not in needed and fed:
            raise ModelError(f"{node.label} is not in the signature.")
        elif node.op == "Placeholder":
            infos[name] = _input(node, fed.get(name))
        elif name not in fed:
            computed.append(node)
    names = [info.name for info in outputs]
    faults = [
        f"the input {name!r} has the unsupported type {kind}."
        for name in infos
        if nodes[name].op.startswith("Placeholder")
        and isinstance(kind := nodes[name].attrs.get("dtype"), str)
    ]
    steps = steps_of(computed, names, faults)
    weights = {name: _weight(source, arrays) for name, source in sources.items()}
    return Program(
        inputs=[info for info in infos.values() if info.name not in weights],
        outputs=outputs,
        weights=weights,
        steps=in_running_order(steps, {*weights, *infos}, names),
        optional_inputs=[info for info in infos.values() if info.name in weights],
    )


def _input(node: FileNode, declared: TensorInfo | None) -> TensorInfo:
    shape, dtype = declared[1:] if declared else (None, None)
    shape, dtype = node.attrs.get("shape", shape), node.attrs.get("dtype", dtype)
    return TensorInfo(node.name, shape, dtype)


def _weight(name: str, arrays: Mapping[str, Tensor | None]) -> Tensor:
    if name not in arrays:
        raise ModelError(f"Const node {name!r} has no weight in weightsManifest.")
    if (array := arrays[name]) is None:
        raise ModelError(f"the weight {name!r} holds strings, which are not supported.")
    return array


def _renamed(program: Program, names: Mapping[str, str]) -> Program:
    values = [names.get(value, value) for value in set(program.value_names())]
    if "" in values or len(set(values)) < len(values):
        raise ModelError(f"its {ORIGINAL_NAMES} are damaged: a name is empty, or is given twice.")

    def each(values: Sequence[str]) -> tuple[str, ...]:
        return tuple(names.get(value, value) for value in values)

    def infos(given: Sequence[TensorInfo]) -> list[TensorInfo]:
        return [info._replace(name=names.get(info.name, info.name)) for info in given]

    steps = [Step(s.label, each(s.inputs), each(s.outputs), s.function) for s in program.steps]
    return replace(
        program,
        inputs=infos(program.inputs),
        optional_inputs=infos(program.optional_inputs),
        outputs=infos(program.outputs),
        weights={names.get(name, name): x for name, x in program.weights.items()},
        steps=steps,
    )


def _with_aliases(
    program: Program, inputs: Sequence[_Port], outputs: Sequence[_Port], names: Mapping[str, str]
) -> Program:
    """A signature's key may hide an inner node, but never one of the inputs or outputs."""

    def aliases(ports: Sequence[_Port], own: Sequence[TensorInfo], values: Iterable[str]) -> Any:
        found = {port.key: names.get(port.info.name, port.info.name) for port in ports}
        for value in values:
            found.setdefault(f"{value}:0", value)
        taken = {info.name for info in own}
        return {alias: value for alias, value in found.items() if alias not in taken}

    fed = [*program.inputs, *program.optional_inputs]
    return replace(
        program,
        input_aliases=aliases(inputs, fed, (info.name for info in fed)),
        output_aliases=aliases(outputs, program.outputs, program.value_names()),
    )
