import json

import numpy as np
import pytest

import kernelry as kr
from support.requirements import require_symbolic_links
from support.tfjs.graph_models import node, placeholder, sample, write

X = np.array([1, 2, 3], np.float32)
SCALE = [placeholder("x", [3]), node("y", "Mul", "x", "w")]


def scaling(folder, **options):
    return write(folder, SCALE, {"w": [2.0, 3.0, 4.0]}, **options)


def answer(source):
    return kr.load(source).run({"x": X})["y"].tolist()


def stored(folder, entries, *shards):
    """A model whose outputs are its weights."""
    paths = [f"shard{i}" for i in range(len(shards))]
    manifest = [{"paths": paths, "weights": entries}]
    write(folder, [node(entry["name"], "Const") for entry in entries], weightsManifest=manifest)
    for path, data in zip(paths, shards, strict=True):
        (folder / path).write_bytes(data)
    return folder


def entry(name, count, dtype="float32"):
    return {"name": name, "shape": [count], "dtype": dtype}


def quantized(name, count, dtype, stored_as, **rest):
    return {**entry(name, count, dtype), "quantization": {"dtype": stored_as, **rest}}


def test_weights_may_be_quantized_misaligned_and_cut_anywhere(tmp_path):
    entries = [
        quantized("floats", 3, "float32", "uint8", scale=0.01, min=-1),
        quantized("halves", 1, "float32", "float16"),
        entry("flags", 2, "bool"),
        entry("plain", 2, "int32"),
        quantized("rounded", 3, "int32", "uint16", scale=0.5, min=-1.0),
    ]
    data = b"\x00\x01\xff" + np.float16(1.5).tobytes() + b"\x00\x02"
    data += np.array([-7, 2**30], "<i4").tobytes() + np.array([1, 3, 65535], "<u2").tobytes()
    weights = kr.load(stored(tmp_path, entries, data[:4], data[4:9], b"", data[9:])).run({})
    np.testing.assert_array_equal(weights.pop("floats"), np.float32([-1, -0.99, 1.55]))
    assert {name: x.tolist() for name, x in weights.items()} == {
        "halves": [1.5],
        "flags": [False, True],
        "plain": [-7, 2**30],
        "rounded": [0, 1, 32767],
    }


def test_strings_that_no_output_needs_are_skipped(tmp_path):
    entries = [entry("text", 2, "string"), entry("w", 3)]
    nodes = [*SCALE, node("w", "Const"), node("text", "Const"), node("check", "Assert", "text")]
    write(tmp_path, nodes, weightsManifest=[{"paths": ["data"], "weights": entries}])
    (tmp_path / "data").write_bytes(b"\x01\0\0\0a\x02\0\0\0bc" + X.tobytes())
    assert answer(tmp_path) == [1, 4, 9]


def sorted_keys(text):
    return json.dumps(json.loads(text), sort_keys=True, indent=2)


@pytest.mark.parametrize(
    "respelt",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\r\n" * 99 + sorted_keys(text).replace("\n", "\r\n")).encode(),
        lambda text: sorted_keys(text).replace("\n", "\r").encode(),
        lambda text: text.replace('"3"', "3").replace('"DT_FLOAT"', "1").encode(),
        lambda text: text.replace('["x", "w"]', '["x:0", "w", "^x"]').encode(),
        lambda text: text.replace("[3]", "[3.0]").encode(),
        lambda text: text.replace("weights.bin", "./weights.bin").encode(),
    ],
)
def test_other_spellings_load_the_same(tmp_path, respelt):
    path = scaling(tmp_path) / "model.json"
    renamed = tmp_path / "other name.json"
    renamed.write_bytes(respelt(path.read_text()))
    assert answer(renamed) == [2, 6, 12]


def test_nodes_may_come_in_any_order(tmp_path):
    write(tmp_path, [node("y", "Neg", "z"), node("z", "Square", "x"), placeholder("x", [-1])])
    assert answer(tmp_path) == answer(tmp_path / "model.json") == [-1, -4, -9]


@pytest.mark.parametrize("given", [[1, 2, 3], X.astype(np.uint8), X.astype(float)])
def test_a_placeholder_with_no_type_takes_any_numbers(tmp_path, given):
    write(tmp_path, [node("x", "Placeholder"), node("y", "Mul", "x", "w")], {"w": 0.5})
    np.testing.assert_array_equal(kr.load(tmp_path).run({"x": given})["y"], X / 2, strict=True)


def test_names_aliases_and_the_order_of_outputs():
    folder, feeds, expected, _ = sample("facemesh")
    model = kr.load(folder)
    assert model.inputs == [("input_1", (None, 192, 192, 3), np.float32)]
    assert [info.name for info in model.outputs] == ["Identity_2", "Identity_1", "Identity"]
    assert model.metadata["format"] == "graph-model"
    results = model.run({"input_1:0": feeds["input_1"]}, ["output_mesh", "Identity_2:0"])
    assert list(results) == ["output_mesh", "Identity_2:0"]
    for mesh in results.values():
        np.testing.assert_allclose(mesh, expected["Identity_2"], atol=1e-3)
    with pytest.raises(kr.ModelError, match="given twice"):
        model.run({"input_1:0": feeds["input_1"], **feeds})


def test_the_signature_in_the_metadata_wins_and_a_key_never_hides_an_output(tmp_path):
    outputs = {"a": {"name": "b:0"}, "b": {"name": "a"}}
    signature = {"inputs": {"image": {"name": "x:0"}}, "outputs": outputs}
    nodes = [placeholder("x", [3]), node("a", "Neg", "x"), node("b", "Square", "a")]
    extra = {"signature": {"outputs": {"x": {}}}, "userDefinedMetadata": {"signature": signature}}
    results = kr.load(write(tmp_path, nodes, **extra)).run({"image": X})
    assert [(name, y.tolist()) for name, y in results.items()] == [
        ("b", [1, 4, 9]),
        ("a", [-1, -2, -3]),
    ]


def test_a_placeholder_with_a_default_may_be_fed(tmp_path):
    nodes = [*SCALE, node("w", "PlaceholderWithDefault", "two", dtype="DT_FLOAT")]
    model = kr.load(write(tmp_path, nodes, {"two": 2.0}))
    assert model(X).numpy().tolist() == [2, 4, 6]
    assert model(X, w=3.0).numpy().tolist() == [3, 6, 9]


def test_shapes_may_depend_on_values(tmp_path):
    nodes = [placeholder("x", [3]), placeholder("k", [], "int32"), node("y", "TopKV2", "x", "k")]
    model = kr.load(write(tmp_path, nodes))
    for k in (1, 3, 0, 2, 1):
        results = model.run({"x": X, "k": k}, ["y", "y:1"])
        assert [y.tolist() for y in results.values()] == [[3, 2, 1][:k], [2, 1, 0][:k]]


def manifest(**changes):
    return lambda document: document["weightsManifest"][0].update(changes)


def weight(**changes):
    return lambda document: document["weightsManifest"][0]["weights"][0].update(changes)


def more(*nodes):
    return lambda document: document["modelTopology"]["node"].extend(nodes)


def top(**changes):
    return lambda document: document.update(changes)


BAD_DOCUMENTS = [
    ("shard 'other.bin' is missing", manifest(paths=["other.bin"])),
    ("outside the model's folder", manifest(paths=["../model/weights.bin"])),
    ("outside the model's folder", manifest(paths=["..\\model\\weights.bin"])),
    ("outside the model's folder", manifest(paths=["/weights.bin"])),
    ("outside the model's folder", manifest(paths=["file:///weights.bin"])),
    ("not a path", manifest(paths=[3])),
    ("lacks a list of paths", manifest(paths="weights.bin")),
    ("too short: 12 bytes, where the weights take 4398046511104", weight(shape=[2**20, 2**20])),
    ("too short", weight(shape=[2**40], dtype="string")),
    ("too long: 12 bytes, where the weights take 8", weight(shape=[2])),
    ("more bytes than any file", weight(shape=[0, 2**62, 2**62])),
    ("invalid shape", weight(shape=[-1, -3])),
    ("dtype float64", weight(dtype="float64")),
    ("quantized as int4", weight(quantization={"dtype": "int4"})),
    ("no scale and min", weight(quantization={"dtype": "uint8"})),
    ("'w' has no weight", weight(name="v")),
    ("no list called weightsManifest", top(weightsManifest=None)),
    ("layers model", top(format="layers-model")),
    ("layers model", top(modelTopology={"model_config": {"class_name": "Sequential"}})),
    ("no list of nodes", top(modelTopology={})),
    ("no outputs", top(modelTopology={"node": []})),
    ("signature is damaged", top(signature={"inputs": ["x"]})),
    ("input 'z', which is not a node", top(signature={"inputs": {"z": {"name": "z"}}})),
    ("outputs needs the value 'z'", top(signature={"outputs": {"z": {"name": "z"}}})),
    ("cycle", more(node("a", "Neg", "b"), node("b", "Neg", "a"), node("c", "Neg", "b"))),
    ("cycle", more(node("a", "Add", "y", "b"), node("b", "Neg", "a"))),
    ("cycle", more(node("a", "Add", "x", "b"), node("b", "Neg", "a"))),
    ("cycle", more(node("a", "Neg", "y", "^b"), node("b", "Neg", "a"), node("c", "Neg", "b"))),
    (
        r"unsupported ops: Hash \(1 node\).*input 's' has the unsupported type DT_STRING",
        more(node("s", "Placeholder", dtype="DT_STRING"), node("h", "Hash", "s")),
    ),
    ("Neg node 'a' needs the value 'z'", more(node("a", "Neg", "z"))),
    ("'y' is given to two nodes", more(node("y", "Neg", "x"))),
    ("must be strings", more({"name": "a"})),
    ("damaged attribute", more(node("a", "Pack", "x", axis={"i": "one"}))),
    ("unsupported type DT_STRING", more(node("a", "Placeholder", dtype="DT_STRING"))),
    ("Neg with 2 outputs", more(node("a", "Neg", "x"), node("b", "Abs", "a:1"))),
    (
        r"unsupported ops: Foo \(2 nodes\), MirrorPad with mode='WRAP' \(1 node\), Zeta",
        more(
            *(node(name, "Foo", "y") for name in "ab"),
            node("c", "Zeta", "y"),
            node("d", "MirrorPad", "y", "w", mode="wrap"),
        ),
    ),
]


@pytest.mark.parametrize(("message", "edit"), BAD_DOCUMENTS, ids=[m for m, _ in BAD_DOCUMENTS])
def test_a_bad_document_is_refused(tmp_path, message, edit):
    with pytest.raises(kr.ModelError, match=f"Cannot load .*{message}"):
        kr.load(scaling(tmp_path / "model", edit=edit))


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12\n"


@pytest.mark.parametrize(
    ("message", "file", "damaged"),
    [
        ("'weights.bin' is too short: 7 bytes", "weights.bin", lambda data: data[:7]),
        ("'weights.bin' is a Git LFS pointer", "weights.bin", lambda data: POINTER),
        ("it is a Git LFS pointer", "model.json", lambda data: POINTER),
        ("cut off", "model.json", lambda data: data[:-9]),
        ("not a TF.js model", "model.json", lambda data: b"[1, 2]"),
        ("nests more than 64 deep", "model.json", lambda data: b"[" * 1_000_000),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, message, file, damaged):
    path = scaling(tmp_path) / file
    path.write_bytes(damaged(path.read_bytes()))
    with pytest.raises(kr.ModelError, match=message):
        kr.load(tmp_path)


def test_bytes_cannot_lead_to_shards(tmp_path):
    with pytest.raises(kr.ModelError, match="Pass its path"):
        kr.load((scaling(tmp_path) / "model.json").read_bytes())


def test_an_unsupported_node_that_no_output_needs_is_ignored(tmp_path):
    signature = {"outputs": {"y": {"name": "y"}}}
    assert answer(scaling(tmp_path, signature=signature, edit=more(node("a", "Foo", "y")))) == [
        2,
        6,
        12,
    ]


def test_a_disposed_model_holds_no_memory(tmp_path):
    before = kr.memory()
    model = kr.load(scaling(tmp_path))
    model.run({"x": X})
    kr.dispose(model)
    assert kr.memory() == before


def test_a_link_out_of_the_folder_is_followed_only_to_where_the_model_lies(tmp_path):
    require_symbolic_links()
    folder, store = scaling(tmp_path / "model"), tmp_path / "store"
    store.mkdir()
    (tmp_path / "alias").symlink_to(folder)
    assert answer(tmp_path / "alias") == [2, 6, 12]
    (folder / "weights.bin").symlink_to((folder / "weights.bin").rename(store / "1"))
    with pytest.raises(kr.ModelError, match=r"is a link to .* outside the model's folder"):
        kr.load(folder)
    (folder / "model.json").symlink_to((folder / "model.json").rename(store / "2"))
    assert answer(folder) == [2, 6, 12]


def test_with_a_signature_a_cycle_counts_if_an_output_waits_for_it(tmp_path):
    edit = more(node("a", "Neg", "y", "^b"), node("b", "NoOp", "^a"))
    assert answer(scaling(tmp_path, signature={"outputs": {"y": {}}}, edit=edit)) == [2, 6, 12]
    with pytest.raises(kr.ModelError, match="cycle"):
        kr.load(scaling(tmp_path, signature={"outputs": {"a": {}}}, edit=edit))
