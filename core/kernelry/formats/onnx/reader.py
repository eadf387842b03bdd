"""From an ONNX file to a program."""

from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO

import kernelry.formats.onnx.importers  # noqa: F401 - fills the table
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.messages import parse_model
from kernelry.formats.onnx.registry import IMPORTERS, importer_for
from kernelry.formats.onnx.tensors import dtype_of, read_tensor
from kernelry.formats.program import Program, Step, TensorInfo, in_running_order

# A later opset may change an operator's meaning, as 13 did Softmax's.
NEWEST_OPSET = 29
# Before this IR version every initializer had to be listed as an input.
_FIRST_IR_WITH_DEFAULTS = 4
_METADATA = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


def read_onnx(stream: BinaryIO, folder: Path | None) -> Program:
    """`folder` is where external weights are looked for."""
    model, spans = parse_model(stream)
    graph, opsets = model.graph, _opsets(model)
    steps = _steps(graph, opsets, folder)
    if graph.sparse_initializer:
        raise ModelError("sparse initializers are not supported. Export them as dense tensors.")
    weights = {
        proto.name: read_tensor(proto, folder, span)
        for proto, span in zip(graph.initializer, spans, strict=True)
    }
    declared = [_tensor_info(value, "input") for value in graph.input]
    outputs = [_tensor_info(value, "output") for value in graph.output]
    if not outputs:
        raise ModelError("its graph has no outputs.")
    given = {*weights, *(info.name for info in declared)}
    has_defaults = model.ir_version >= _FIRST_IR_WITH_DEFAULTS
    return Program(
        inputs=[info for info in declared if info.name not in weights],
        outputs=outputs,
        weights=weights,
        steps=in_running_order(steps, given, (info.name for info in outputs)),
        optional_inputs=[info for info in declared if info.name in weights and has_defaults],
        metadata={
            **{name: getattr(model, name) for name in _METADATA if getattr(model, name)},
            "opset": opsets.get(""),
            **{entry.key: entry.value for entry in model.metadata_props},
        },
    )


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(model: Any) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
    if not opsets:
        raise ModelError("it names no opset, so it was cut off or is damaged. Export it again.")
    if opsets.get("", 0) > NEWEST_OPSET:
        raise ModelError(
            f"it uses opset {opsets['']}, and the newest known is {NEWEST_OPSET}. "
            "Export it for an earlier opset, or upgrade kernelry."
        )
    return opsets


def _tensor_info(value: Any, role: str) -> TensorInfo:
    owner, kind = f"the {role} {value.name!r}", value.type.WhichOneof("value")
    if kind not in ("tensor_type", None):
        raise ModelError(f"{owner} is a {kind.removesuffix('_type')}. Only tensors are supported.")
    tensor = value.type.tensor_type
    # Exporters spell a free length as a name, as nothing, as -1 or as 0.
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    dtype = dtype_of(tensor.elem_type, owner, value) if tensor.elem_type else None
    return TensorInfo(value.name, shape if tensor.HasField("shape") else None, dtype)


def _steps(graph: Any, opsets: dict[str, int], folder: Path | None) -> list[Step]:
    steps = []
    unsupported: Counter[str] = Counter()
    for node in graph.node:
        domain = _domain(node.domain)
        op = f"{domain}.{node.op_type}" if domain else node.op_type
        opset = opsets.get(domain, 0)
        importer = importer_for(domain, node.op_type, opset)
        if importer is None:
            known = (domain, node.op_type) in IMPORTERS
            unsupported[f"{op} of opset {opset}" if known else op] += 1
            continue
        inputs, outputs = tuple(node.input), tuple(node.output)
        attrs = {attr.name: _attribute(attr, folder) for attr in node.attribute}
        unsupported.update(f"{op} {why}" for why in importer.objections(inputs, outputs, attrs))
        label = f"{op} node {node.name or next(iter(outputs), '')!r}"
        steps.append(Step(label, inputs, outputs, importer.bind(outputs, attrs)))
    if unsupported:
        listed = (f"{op} ({n} node{'s' * (n > 1)})" for op, n in sorted(unsupported.items()))
        raise ModelError(f"it uses unsupported ops: {', '.join(listed)}.")
    return steps


def _attribute(attr: Any, folder: Path | None) -> Any:
    match attr.type:
        case attr.FLOAT:
            return attr.f
        case attr.INT:
            return attr.i
        case attr.STRING:
            return attr.s.decode(errors="replace")
        case attr.TENSOR:
            return read_tensor(attr.t, folder)
        case attr.FLOATS:
            return tuple(attr.floats)
        case attr.INTS:
            return tuple(attr.ints)
        case attr.STRINGS:
            return tuple(text.decode(errors="replace") for text in attr.strings)
    return f"<{attr.AttributeType.Name(attr.type).lower()}>"
