"""Small graph models for tests, written without kernelry's writer, and the sample models."""

import base64
import json
from dataclasses import dataclass

import numpy as np

from support.requirements import shared_file

SAMPLES = (
    *("basic-pitch", "blazeface-front", "centernet", "facemesh"),
    *("handlandmark-lite", "selfie", "style-transformer"),
)
_TYPES = {"float32": "DT_FLOAT", "int32": "DT_INT32", "bool": "DT_BOOL"}


def _case(folder):
    with np.load(folder / "case.npz") as case:
        return [
            {key.removeprefix(side): case[key] for key in case if key.startswith(side)}
            for side in ("in:", "out:")
        ]


def looping_sample(name):
    """The folder, the feeds, and TF.js's outputs for them."""
    folder = shared_file(f"data/tfjs_loops/{name}")
    return folder, *_case(folder)


def sample(name):
    """The folder, the feeds, TF.js's outputs for them, and the tolerance."""
    folder = shared_file(f"data/tfjs/{name}")
    feeds, expected = _case(folder)
    index = json.loads((folder.parent / "index.json").read_text())
    return folder, feeds, expected, index[name]["tolerance"]


def array(value):
    value = np.asarray(value)
    return value.astype({"f": np.float32, "i": np.int32, "b": bool}[value.dtype.kind])


def _item(value):
    if isinstance(value, str):
        is_type = value.startswith("DT_")
        return ("type", value) if is_type else ("s", base64.b64encode(value.encode()).decode())
    return {bool: "b", int: "i", float: "f"}[type(value)], str(value) if type(
        value
    ) is int else value


def _attribute(value):
    if isinstance(value, dict):
        return value
    if not isinstance(value, list):
        return dict([_item(value)])
    return {"list": {_item(value[0])[0]: [_item(each)[1] for each in value]} if value else {}}


def node(name, op, *inputs, **attrs):
    attrs = {key: _attribute(value) for key, value in attrs.items()}
    return {"name": name, "op": op, "input": list(inputs), "attr": attrs}


def placeholder(name, shape, dtype="float32"):
    dims = [{"size": str(length)} for length in shape]
    return node(name, "Placeholder", dtype=_TYPES[dtype], shape={"shape": {"dim": dims}})


def write(folder, nodes, weights=None, edit=None, **extra):
    """A model with a Const for each weight. `edit` may change the JSON before it is written."""
    weights = {name: array(value) for name, value in (weights or {}).items()}
    entries = [{"name": k, "shape": x.shape, "dtype": x.dtype.name} for k, x in weights.items()]
    document = {
        "modelTopology": {"versions": {}, "node": [*nodes, *(node(k, "Const") for k in weights)]},
        "weightsManifest": [{"paths": ["weights.bin"], "weights": entries}],
        **extra,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights.bin").write_bytes(b"".join(x.tobytes() for x in weights.values()))
    if edit:
        edit(document)
    (folder / "model.json").write_text(json.dumps(document))
    return folder


@dataclass
class Call:
    """An op on arrays, which are fed; lists and numbers, which are weights; or other calls."""

    op: str
    operands: tuple
    attrs: dict
    outputs: int

    def parts(self):
        """The nodes, the feeds and the weights."""
        parts = [], {}, {}
        self._add("y", *parts)
        return parts

    def written(self, folder):
        """The folder, the feeds and the names of the outputs."""
        nodes, feeds, weights = self.parts()
        names = ["y", *(f"y:{i}" for i in range(1, self.outputs))]
        return write(folder, nodes, weights), feeds, names

    def _add(self, name, nodes, feeds, weights):
        inputs = [f"{name}_{i}" for i in range(len(self.operands))]
        for own, operand in zip(inputs, self.operands, strict=True):
            if isinstance(operand, Call):
                operand._add(own, nodes, feeds, weights)
            elif isinstance(operand, np.ndarray):
                feeds[own] = array(operand)
                nodes.append(placeholder(own, operand.shape, feeds[own].dtype.name))
            else:
                weights[own] = operand
        nodes.append(node(name, self.op, *inputs, **self.attrs))


def call(op, *operands, outputs=1, **attrs):
    return Call(op, operands, attrs, outputs)
