"""The outputs that are no arrays of numbers: class labels that are strings, and ZipMap's dicts.

    label = LinearClassifier(x), of ("cat", "dog")    in the graph, [1, 0]
    out = Identity(label)                             for the caller, ["dog", "cat"]

A graph holds a string as its position in a list, and ZipMap's result as the matrix that it was
made from. That is right only while nodes merely move such values, so all else is refused.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.ml.attributes import DOMAIN, constant
from kernelry.formats.onnx.registry import is_supplied
from kernelry.formats.program import Step, TensorInfo

_STRING = 8
_OBJECT = np.dtype(object)
# Each gives elements of its first input.
_MOVES = {
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Gather",
    "ArrayFeatureExtractor",
}
_CLASSIFIERS = {"LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier"}


class Strings:
    def __init__(self, texts: Iterable[bytes]) -> None:
        self.table = np.array([text.decode(errors="replace") for text in texts], object)

    def __call__(self, positions: Array) -> Array:
        return self.table[positions.ravel()].reshape(positions.shape)


@dataclass(frozen=True)
class Dicts:
    keys: Sequence[int | str]

    def __call__(self, rows: Array) -> list[dict[int | str, float]]:
        keys = self.keys
        return [dict(zip(keys, row, strict=False)) for row in rows.tolist()]


def source_of(node: Any, attrs: Mapping[str, Any]) -> Strings | Dicts | None:
    """What the node's first output stands for, if it is a source of strings or dicts."""
    if node.domain != DOMAIN or is_supplied(DOMAIN, node.op_type):
        return None

    def strings(*names: str) -> list[bytes]:
        given = [attrs[name] for name in names if name in attrs]
        return [text for attr in given for text in (*attr.strings, *attr.t.string_data)]

    if node.op_type == "LabelEncoder" and (values := strings("values_strings", "values_tensor")):
        default = attrs["default_string"].s if "default_string" in attrs else b"_Unused"
        return Strings([*values, *(strings("default_tensor")[:1] or [default])])
    labels = Strings(strings("classlabels_strings"))
    if node.op_type == "ZipMap":
        numbers = attrs["classlabels_int64s"].ints if "classlabels_int64s" in attrs else ()
        return Dicts([*labels.table, *numbers])
    return labels if node.op_type in _CLASSIFIERS and labels.table.size else None


class Labels:
    """Those values of a main graph, by name, each with the function that decodes it."""

    def __init__(self, graph: Any) -> None:
        self.decoders: dict[str, Strings | Dicts] = {
            proto.name: Strings(proto.string_data)
            for proto in graph.initializer
            if proto.data_type == _STRING
        }
        for node in graph.node:
            attrs = {attr.name: attr for attr in node.attribute} if node.domain == DOMAIN else {}
            if node.output and node.output[0] and (source := source_of(node, attrs)):
                self.decoders[node.output[0]] = source
        self._moved: set[str] = set()
        readers: dict[str, list[Any]] = {}
        for node in graph.node if self.decoders else ():
            if node.input and node.output and node.output[0]:
                readers.setdefault(node.input[0], []).append(node)
        pending = list(self.decoders)
        for name in pending:
            for node in readers.pop(name, ()):
                if _moves(node, self.decoders[name]):
                    self.decoders[node.output[0]] = self.decoders[name]
                    self._moved.add(node.output[0])
                    pending.append(node.output[0])

    def without_casts(self, nodes: Sequence[Any]) -> Sequence[Any]:
        """Converters cast strings to strings."""

        def plain(node: Any) -> Any:
            if node.op_type == "Cast" and self._moved.intersection(node.output):
                node = deepcopy(node)
                node.op_type = "Identity"
                node.ClearField("attribute")
            return node

        return [*map(plain, nodes)] if self._moved else nodes

    def positions(self, proto: Any) -> Tensor:
        """What stands for an initializer of strings."""
        try:
            return constant(np.arange(len(proto.string_data)).reshape(tuple(proto.dims)))
        except ValueError:
            raise ModelError(f"the strings of {proto.name!r} do not fill its shape.") from None

    def info(self, value: Any) -> TensorInfo | None:
        if value.name not in self.decoders:
            return None
        if isinstance(self.decoders[value.name], Dicts):
            return TensorInfo(value.name, (None,), _OBJECT)
        tensor = value.type.tensor_type
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        return TensorInfo(value.name, shape if tensor.HasField("shape") else None, _OBJECT)

    def refuse_other_uses(self, steps: Iterable[Step]) -> None:
        for step in steps if self.decoders else ():
            first = 1 if self._moved.intersection(step.outputs[:1]) else 0
            for name in filter(self.decoders.__contains__, step.inputs[first:]):
                if isinstance(self.decoders[name], Dicts):
                    raise ModelError(
                        f"{step.label} reads {name!r}, which ZipMap makes. That can only be an "
                        "output. Export the model without ZipMap."
                    )
                raise ModelError(
                    f"{step.label} reads {name!r}, which has the unsupported type string. Strings "
                    "can only be class labels on their way to an output. Encode them as integers."
                )


def _moves(node: Any, decoder: Strings | Dicts) -> bool:
    domain = DOMAIN if node.op_type == "ArrayFeatureExtractor" else ""
    if node.domain.removesuffix("ai.onnx") != domain or is_supplied(domain, node.op_type):
        return False
    if isinstance(decoder, Dicts):
        return bool(node.op_type == "Identity")
    is_cast = node.op_type == "Cast" and ("to", _STRING) in [(a.name, a.i) for a in node.attribute]
    return is_cast or node.op_type in _MOVES
