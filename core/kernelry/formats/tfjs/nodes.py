"""The nodes of a graph, and their spelling in JSON."""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.spec import Shape
from kernelry.engine.errors import ModelError

# In userDefinedMetadata: the names of inputs and outputs that a node cannot have, by node.
ORIGINAL_NAMES = "originalNames"
# The attribute of a Const whose weight has another name than the node. No file can give it.
WEIGHT = "_weight"
# Old files give a type by its number. TF.js narrows each type to one of its own four.
_TYPES: list[tuple[str, int, DType]] = [
    ("DT_FLOAT", 1, dtypes.float32),
    ("DT_INT32", 3, dtypes.int32),
    ("DT_BOOL", 10, dtypes.bool_),
    ("DT_COMPLEX64", 8, dtypes.complex64),
    ("DT_DOUBLE", 2, dtypes.float32),
    ("DT_HALF", 19, dtypes.float32),
    ("DT_UINT8", 4, dtypes.int32),
    ("DT_INT16", 5, dtypes.int32),
    ("DT_INT8", 6, dtypes.int32),
    ("DT_INT64", 9, dtypes.int32),
    ("DT_UINT16", 17, dtypes.int32),
    ("DT_COMPLEX128", 18, dtypes.complex64),
]
_DTYPES = {key: dtype for name, number, dtype in _TYPES for key in (name, number)}
_TYPE_NAMES = {dtype: name for name, _, dtype in reversed(_TYPES)}
DTYPES = tuple(_TYPE_NAMES)
_BY_KIND = {dtype.kind: dtype for dtype in DTYPES} | {"u": dtypes.int32}
# What an attribute is where its one key is left out, since it holds the default.
_UNSET = None


def narrowed(dtype: DType) -> DType:
    """The dtype in which TF.js holds such values."""
    return _BY_KIND[dtype.kind]


@dataclass(frozen=True)
class FileNode:
    """`inputs` are `name` for a node's first output, and `name:1` and so on for the others."""

    name: str
    op: str
    inputs: tuple[str, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    runs_after: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.op} node {self.name!r}"


def is_layers_model(document: Mapping[str, Any]) -> bool:
    keras = {"model_config", "class_name"}.intersection(document.get("modelTopology") or ())
    return document.get("format") == "layers-model" or bool(keras)


def value_name(reference: str) -> str:
    return reference.removesuffix(":0")


def split_reference(reference: str) -> tuple[str, int]:
    """A value's node, and which of its outputs the value is."""
    node, _, index = reference.rpartition(":")
    return (node, int(index)) if node and index.isdecimal() and len(index) < 20 else (reference, 0)


def decode_node(entry: Any) -> FileNode:
    fields = entry if isinstance(entry, dict) else {}
    name, op, references = fields.get("name"), fields.get("op"), fields.get("input") or []
    texts = [name, op, *references] if isinstance(references, list) else [None]
    if not all(text and isinstance(text, str) for text in texts):
        raise ModelError(
            f"the node {str(entry)[:200]} is damaged: its name, op and inputs must be strings."
        )
    attrs = {}
    try:
        for key, given in (fields.get("attr") or {}).items():
            if not key.startswith("_") and (value := _decode_attribute(given)) is not _UNSET:
                attrs[key] = value
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise ModelError(f"{op} node {name!r} has a damaged attribute: {error}.") from None
    inputs = tuple(value_name(each) for each in references if not each.startswith("^"))
    runs_after = tuple(each[1:] for each in references if each.startswith("^"))
    return FileNode(str(name), str(op), inputs, attrs, runs_after)


def decode_nodes(entries: Iterable[Any]) -> dict[str, FileNode]:
    nodes: dict[str, FileNode] = {}
    for node in map(decode_node, entries):
        if nodes.setdefault(node.name, node) is not node:
            raise ModelError(f"the name {node.name!r} is given to two nodes.")
    return nodes


def decode_type(given: Any) -> DType | str:
    """The dtype, or else the name of a type that tensors cannot have."""
    return _DTYPES.get(given, "DT_STRING" if given == 7 else str(given))


def decode_shape(given: Any) -> tuple[int | None, ...] | None:
    if given.get("unknownRank") or given.get("unknown_rank"):
        return None
    sizes = (int(dim.get("size", 0)) for dim in given.get("dim") or ())
    return tuple(size if size >= 0 else None for size in sizes)


def _decode_text(given: Any) -> str:
    raw = bytes(given) if isinstance(given, list) else base64.b64decode(given, validate=True)
    return raw.decode(errors="replace")


_DECODERS: dict[str, Any] = {
    "s": _decode_text,
    "i": int,
    "f": float,
    "b": bool,
    "type": decode_type,
    "shape": decode_shape,
    "func": lambda given: str(given.get("name", "")),
}


def _decode_attribute(given: Any) -> Any:
    if "list" in given:
        lists = given["list"]
        return tuple(read(item) for key, read in _DECODERS.items() for item in lists.get(key) or ())
    return next((read(given[key]) for key, read in _DECODERS.items() if key in given), _UNSET)


def encode_node(node: FileNode) -> dict[str, Any]:
    attrs = {key: _encode_attribute(key, value) for key, value in node.attrs.items()}
    entry = {"name": node.name, "op": node.op, "input": list(node.inputs), "attr": attrs}
    return {key: value for key, value in entry.items() if value}


def encode_type(dtype: DType) -> str:
    return _TYPE_NAMES[narrowed(dtype)]


def encode_shape(shape: Shape) -> dict[str, Any]:
    return {"dim": [{"size": str(size)} for size in shape]}


def _encode_attribute(name: str, value: Any) -> dict[str, Any]:
    if name == "shape":
        return {"shape": encode_shape(value)}
    if not isinstance(value, tuple | list):
        return dict([_encode_item(value)])
    pairs = [_encode_item(item) for item in value]
    return {"list": {pairs[0][0]: [item for _, item in pairs]} if pairs else {}}


def _encode_item(value: Any) -> tuple[str, Any]:
    if isinstance(value, np.dtype):
        return "type", encode_type(value)
    if isinstance(value, str):
        return "s", base64.b64encode(value.encode()).decode()
    if isinstance(value, bool):
        return "b", value
    return ("i", str(value)) if isinstance(value, int) else ("f", value)
