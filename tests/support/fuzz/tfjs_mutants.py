"""Small TF.js graph models, and mutations of their JSON and their shards."""

import base64
import copy
from contextlib import suppress

from kernelry.formats.tfjs.steps import IMPORTERS
from support.fuzz.damage import FLOATS, INTS, TEXTS, damaged_bytes, other_array, other_list
from support.tfjs import flow_cases
from support.tfjs.control_flow import FORMS
from support.tfjs.graph_models import array, node, placeholder, write
from support.tfjs.op_cases import CASES

_WORDS = (*TEXTS, "DT_FLOAT", "DT_INT32", "DT_BOOL", "DT_STRING", "DT_COMPLEX64")
_STORED = ("float32", "int32", "bool", "complex64", "string", "uint8", "uint16", "float16")
_DEEP = "nested lists"


def originals():
    """Groups of models, one group for each op. A model is its nodes, feeds and weights."""
    groups = {}
    for case in CASES:
        groups.setdefault(case.op, []).append(case.parts())
    return list(groups.values())


def looping_originals():
    """These have a library of functions too. A mutant's loop may rightly never end."""
    parts = (case.parts(form) for case in flow_cases.CASES.values() for form in FORMS)
    return [[(nodes, {"x": flow_cases.X}, weights, library)] for nodes, weights, library in parts]


def write_mutant(rng, original, folder):
    """The path of a mutant of `original`, and the original's feeds."""
    nodes, feeds, weights, *library = copy.deepcopy(original)
    weights = {name: array(value) for name, value in weights.items()}
    kinds = rng.choices(("graph", "json", "bytes"), (7, 2, 1), k=rng.choice((1, 1, 2, 3)))
    for _ in range(kinds.count("graph")):
        with suppress(IndexError):  # it may lack the part
            rng.choice(_MUTATIONS)(rng, nodes, feeds, weights)

    def edit(document):
        if library:
            document["modelTopology"] |= {"node": nodes, "library": library[0]}
            document["signature"] = {"outputs": {"y": {"name": "y:0"}}}
        if "json" in kinds:
            _add_optional_parts(rng, document, feeds)
        for _ in range(kinds.count("json")):
            _any_value(rng, document)

    write(folder, nodes, weights, edit)
    depth = rng.choice((5, 500, 990, 5000))
    text = (folder / "model.json").read_text().replace(f'"{_DEEP}"', "[" * depth + "]" * depth)
    (folder / "model.json").write_text(text)
    for file in rng.choices(("model.json", "model.json", "weights.bin"), k=kinds.count("bytes")):
        (folder / file).write_bytes(damaged_bytes(rng, (folder / file).read_bytes()))
    return folder, feeds


def _add_optional_parts(rng, document, feeds):
    def port(name, shape):
        dims = [{"size": str(length)} for length in shape]
        return {"name": f"{name}:0", "dtype": "DT_FLOAT", "tensorShape": {"dim": dims}}

    inputs = {f"in_{name}": port(name, x.shape) for name, x in feeds.items()}
    document["signature"] = {"inputs": inputs, "outputs": {"out": port("y", [-1])}}
    if rng.random() < 0.3:
        document["userDefinedMetadata"] = {"originalNames": {"y": "y:a", "y_0": "x", "y_1": "z"}}
    for entry in document["weightsManifest"][0]["weights"]:
        if rng.random() < 0.3 and entry["dtype"] != "bool":
            entry["shape"] = [*entry["shape"], 2]
            entry["quantization"] = {"dtype": "uint16", "scale": 0.5, "min": -1}


def _places(value):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _any_value(rng, document):
    """Of the manifest and the signature above all, which other mutations leave whole."""
    places = list(_places(rng.choice([document, *document.values()]))) or list(_places(document))
    owner, key = rng.choice(places)
    words = [o[k] for o, k in _places(document) if isinstance(o[k], str)]
    odd = (None, True, [], {}, [[]], [None], 10**400, "9" * 5000, "y:" + "9" * 5000, _DEEP)
    value = rng.choice(rng.choice((INTS, FLOATS, _WORDS, _STORED, words, odd, odd)))
    if isinstance(owner[key], list) and rng.random() < 0.5:
        value = other_list(rng, owner[key], lambda: value)
    owner[key] = copy.deepcopy(value)
    if rng.random() < 0.1:
        del owner[key]


def _attribute_value(rng, nodes, feeds, weights):
    def new(kind):
        if kind == "s":
            return base64.b64encode(
                rng.choice((*TEXTS, "NCHW", "VALID", "Prelu")).encode()
            ).decode()
        return rng.choice({"i": INTS, "f": FLOATS, "b": (True, False)}.get(kind, _WORDS))

    attr = rng.choice([a for n in nodes if n["op"] != "Placeholder" for a in n["attr"].values()])
    kind = rng.choice(list(attr.get("list", attr)))
    if "list" in attr:
        attr["list"][kind] = other_list(rng, attr["list"][kind], lambda: new(kind))
    else:
        attr[kind] = new(kind)


def _new_attribute(rng, nodes, feeds, weights):
    """One that the op has, of any type."""
    target, number = nodes[-1], rng.choice(INTS)
    name = rng.choice(list(IMPORTERS[target["op"]].keywords))
    value = rng.choice(
        (number, [number] * rng.randint(1, 5), rng.choice(FLOATS), rng.choice(_WORDS))
    )
    target["attr"] |= node("", "", **{name: value})["attr"]


def _weight(rng, nodes, feeds, weights):
    name = rng.choice(list(weights))
    weights[name] = other_array(rng, weights[name], _STORED[:3])


def _input(rng, nodes, feeds, weights):
    name = rng.choice(list(feeds))
    x = feeds[name] = other_array(rng, feeds[name], _STORED[:3])
    nodes[:] = [placeholder(name, x.shape, x.dtype.name) if n["name"] == name else n for n in nodes]


def _wiring(rng, nodes, feeds, weights):
    """Also makes cycles, control edges and references to other outputs."""

    def name():
        known = rng.choice([*(n["name"] for n in nodes), *weights])
        return rng.choice((known, known, known, f"^{known}", f"{known}:{rng.choice(INTS)}"))

    target = rng.choice(nodes)
    target["input"] = other_list(rng, target["input"], name)


def _operator(rng, nodes, feeds, weights):
    nodes[-1]["op"] = rng.choice(sorted(IMPORTERS))


_MUTATIONS = (*(_attribute_value, _new_attribute, _weight, _input) * 2, _wiring, _operator)
