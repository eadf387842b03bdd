"""Operators that are run as the function by which the standard defines them.

Only these pay for importing the onnx package, which holds the functions.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError

# (domain, operator) -> the first opset that has it
EXPANDED = {
    ("", "BlackmanWindow"): 17,
    ("", "CausalConvWithState"): 27,
    ("", "CenterCropPad"): 18,
    ("", "GeGLU"): 29,
    ("", "GroupedMatMul"): 29,
    ("", "HammingWindow"): 17,
    ("", "HannWindow"): 17,
    ("", "LinearAttention"): 27,
    ("", "LogCumSumExp"): 29,
    ("", "NegativeLogLikelihoodLoss"): 12,
    ("", "Pack"): 29,
    ("", "SoftmaxCrossEntropyLoss"): 12,
    ("", "SwiGLU"): 28,
    ("", "Unpack"): 29,
    ("ai.onnx.preview", "FlexAttention"): 1,
}
# The functions take any other value of these for one of those listed, without a word.
_REDUCTIONS = {"reduction": (b"none", b"sum", b"mean")}
_CHOICES: dict[str, Mapping[str, Container[bytes]]] = {
    "CausalConvWithState": {"activation": (b"none", b"silu", b"swish")},
    "GeGLU": {"approximate": (b"none", b"tanh")},
    "LinearAttention": {"update_rule": (b"linear", b"gated", b"delta", b"gated_delta")},
    "NegativeLogLikelihoodLoss": _REDUCTIONS,
    "SoftmaxCrossEntropyLoss": _REDUCTIONS,
}


def find(domain: str, op: str, opset: int) -> Any:
    """The schema, if the operator is expanded and the installed onnx has its function."""
    if opset < EXPANDED.get((domain, op), opset + 1):
        return None
    defs = import_module("onnx.defs")
    try:
        schema = defs.get_schema(op, opset, domain)
    except defs.SchemaError:
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None


def objections(
    schema: Any, inputs: Sequence[str], outputs: Sequence[str], attrs: Mapping[str, Any]
) -> Iterator[str]:
    """As an importer's: words that follow the operator's name."""
    declared = schema.attributes
    yield from (f"with the attribute {name}" for name in attrs if name not in declared)
    for name, allowed in _CHOICES.get(schema.name, {}).items():
        if (given := attrs.get(name)) is not None and given.s not in allowed:
            yield f"with {name}={given.s.decode(errors='replace')!r}"
    for name, attr in declared.items():
        if attr.required and name not in attrs:
            yield f"without the attribute {name}"
    if len(inputs) < schema.min_input or not all(inputs[: schema.min_input]):
        yield "with an input missing"
    if len(inputs) > schema.max_input:
        yield f"with {len(inputs)} inputs"
    if len(outputs) > schema.max_output:
        yield f"with {len(outputs)} outputs"


@dataclass(frozen=True)
class FunctionCall:
    """A node of such an operator. `arguments` are its attributes, defaults included."""

    schema: Any
    opset: int
    node: bytes
    arguments: Mapping[str, Any]

    @classmethod
    def of(cls, schema: Any, opset: int, node: Any, attrs: Mapping[str, Any]) -> "FunctionCall":
        node = deepcopy(node)  # or it would keep the whole model's message alive
        del node.attribute[:]
        for name, attr in attrs.items():
            node.attribute.append(attr)
            node.attribute[-1].name = name
        defaults = {name: attr.default_value for name, attr in schema.attributes.items()}
        arguments = {name: attr for name, attr in defaults.items() if attr.type}
        arguments |= {attr.name: attr for attr in node.attribute}
        return cls(schema, opset, node.SerializeToString(), arguments)

    def function(self, inputs: Sequence[Tensor | None]) -> Any:
        """The FunctionProto for inputs of these types."""
        onnx, schema = import_module("onnx"), self.schema
        typed = schema.context_dependent_function_opset_versions
        versions = [*typed, *schema.function_opset_versions]
        version = max((v for v in versions if v <= self.opset), default=min(versions))
        if version not in typed:
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
        types = [b"" if x is None else _type_of(onnx.helper, x) for x in inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                version, self.node, types
            )
        except (RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(f"the onnx package cannot expand it: {error}") from None
        function = onnx.FunctionProto.FromString(data)
        if not function.node:
            raise ModelError("the standard does not define it for these attributes and types.")
        return function


def _type_of(helper: Any, x: Tensor) -> Any:
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    shape = [n if type(n) is int else str(n) for n in x.shape]  # a free length goes by its name
    return helper.make_tensor_type_proto(element, shape).SerializeToString()
