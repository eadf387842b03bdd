"""From an ONNX file to a program."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import kernelry.formats.onnx.importers  # noqa: F401 - fills the table
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.noise import KEYS
from kernelry.formats.onnx.bodies import Context, domain_of, opsets_of
from kernelry.formats.onnx.four_bits import refuse_computed_four_bits
from kernelry.formats.onnx.messages import parse_model
from kernelry.formats.onnx.ml.labels import Labels
from kernelry.formats.onnx.shelf import Shelf
from kernelry.formats.onnx.tensors import tensor_info
from kernelry.formats.program import Program, Source, in_running_order

# A later opset may change an operator's meaning, as 13 did Softmax's.
NEWEST_OPSET = 29
# Before this IR version every initializer had to be listed as an input.
_FIRST_IR_WITH_DEFAULTS = 4
_METADATA = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


def read_onnx(stream: BinaryIO, model_file: Path | None) -> Program:
    """External weights are looked for beside `model_file`."""
    return _read(stream, Shelf(model_file, {}))


def read_again(document: bytes, weights: Mapping[str, Tensor]) -> Program:
    """The program whose `source` had these."""
    return _read(io.BytesIO(document), Shelf(None, weights))


def _read(stream: BinaryIO, shelf: Shelf) -> Program:
    model, spans = parse_model(stream)
    graph, opsets = model.graph, _opsets(model)
    functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
    labels = Labels(graph)
    steps = Context(opsets, shelf.read, functions).checked_steps(labels.without_casts(graph.node))
    labels.refuse_other_uses(steps)
    refuse_computed_four_bits(graph)
    if graph.sparse_initializer:
        raise ModelError("sparse initializers are not supported. Export them as dense tensors.")
    weights = {
        proto.name: labels.positions(proto)
        if proto.name in labels.decoders
        else shelf.read(proto, span)
        for proto, span in zip(graph.initializer, spans, strict=True)
    }
    declared = [tensor_info(value, "input") for value in graph.input]
    outputs = [labels.info(value) or tensor_info(value, "output") for value in graph.output]
    if not outputs:
        raise ModelError("its graph has no outputs.")
    given = {KEYS, *weights, *(info.name for info in declared)}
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
        axis_names={
            value.name: [str(dim.dim_param) for dim in value.type.tensor_type.shape.dim]
            for value in graph.input
        },
        decoders=labels.decoders,
        source=Source("onnx", model.SerializeToString(), shelf.tensors),
    )


def _opsets(model: Any) -> dict[str, int]:
    opsets = opsets_of(model)
    if not opsets:
        raise ModelError("it names no opset, so it was cut off or is damaged. Export it again.")
    if opsets.get("", 0) > NEWEST_OPSET:
        raise ModelError(
            f"it uses opset {opsets['']}, and the newest known is {NEWEST_OPSET}. "
            "Export it for an earlier opset, or upgrade kernelry."
        )
    return opsets
