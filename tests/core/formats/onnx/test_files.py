"""Every way of storing a model, and every way in which the file can be wrong."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import kernelry as kr
from kernelry.formats.onnx.tensors import DTYPES
from support.onnx_models import parsed
from support.requirements import require_symbolic_links

SCALE = parsed("(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=[2.0, 3.0])


def edited(change, data=SCALE):
    proto = onnx.load_from_string(data)
    change(proto.graph)
    return proto.SerializeToString()


def test_a_source_is_a_path_or_bytes(tmp_path):
    path = tmp_path / "no extension"
    path.write_bytes(SCALE)
    models = [kr.load(s) for s in (path, str(path), SCALE, bytearray(SCALE), memoryview(SCALE))]
    path.write_bytes(b"")  # nothing is read later
    for model in models:
        assert model([1, 2]).numpy().tolist() == [2, 6]


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("number", DTYPES)
def test_weights_of_every_type_in_initializers_and_constants(number, raw):
    dtype = helper.tensor_dtype_to_np_dtype(number)
    w = np.array([[0, 1, -2], [3, -100, 5]]).astype(dtype)
    w = w * (1 + 2j) if dtype.kind == "c" else w
    tensor = helper.make_tensor("w", number, w.shape, w.tobytes() if raw else w.ravel(), raw)
    outputs = [onnx.ValueInfoProto(name=name) for name in "wc"]
    nodes = [helper.make_node("Constant", [], ["c"], value=tensor)]
    graph = helper.make_graph(nodes, "graph", [], outputs, [tensor])
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("ai.onnx", 17)])
    results = kr.load(proto.SerializeToString()).run({})
    for name in "wc":
        assert_array_equal(results[name], w, strict=True)


def test_nodes_may_come_in_any_order():
    data = parsed("(float x) => (float y) { y = Sub(b, a) b = Mul(a, a) a = Neg(x) }")
    assert float(kr.load(data)(3)) == 12


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    text = "(float[2] x) => (float[2] y) { p = Mul(x, w) y = Add(p, b) }"
    proto = onnx.load_from_string(parsed(text, w=[2.0, 3.0], b=[1.0, -1.0]))
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_external_weights(external):
    assert kr.load(external)([1, 2]).numpy().tolist() == [3, 5]
    with pytest.raises(kr.ModelError, match="Pass its path"):
        kr.load(external.read_bytes())
    weights = external.with_name("weights")
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(kr.ModelError, match="takes 8 bytes, but 7 are stored"):
        kr.load(external)
    weights.write_bytes(BAD_FILES["Git LFS pointer"])
    with pytest.raises(kr.ModelError, match="kept in 'weights', is a Git LFS pointer"):
        kr.load(external)
    weights.unlink()
    with pytest.raises(kr.ModelError, match="kept in 'weights', is missing"):
        kr.load(external)


def test_external_weights_must_lie_in_the_models_folder(external, tmp_path):
    outside = external.with_name("weights").rename(tmp_path / "weights")
    proto = onnx.load(external, load_external_data=False)
    for location in ("../weights", str(outside)):
        proto.graph.initializer[0].external_data[0].value = location
        external.write_bytes(proto.SerializeToString())
        with pytest.raises(kr.ModelError, match="outside the model's folder"):
            kr.load(external)


def test_a_link_out_of_the_folder_is_followed_only_to_where_the_model_lies(external, tmp_path):
    require_symbolic_links()
    (store := tmp_path / "store").mkdir()
    weights = external.with_name("weights")
    weights.symlink_to(weights.rename(store / "1"))
    with pytest.raises(kr.ModelError, match=r"is a link to .* outside the model's folder"):
        kr.load(external)
    external.symlink_to(external.rename(store / "2"))
    assert kr.load(external)([1, 2]).numpy().tolist() == [3, 5]


def with_empty_weight(*dims):
    return edited(lambda graph: graph.initializer.add(name="e", data_type=1, dims=dims))


BAD_FILES = {
    "more bytes than any file": with_empty_weight(0, 2**62, 2**62),
    "65 dimensions": with_empty_weight(*[0] * 65),
    "it is empty": b"",
    "not an ONNX model": b"\x89PNG\r\n\x1a\n" + bytes(100),
    "cut off": SCALE[:40],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "JSON, but has no modelTopology": b'\xef\xbb\xbf {"format": "graph-model"}',
    "cycle": parsed("(float x) => (float y) { a = Add(x, y) y = Neg(a) }"),
    "Neg node 'y' needs the value 'z'": parsed("(float x) => (float y) { y = Neg(z) }"),
    "outputs needs the value 'y'": parsed("(float x) => (float y) { z = Neg(x) }"),
    "'y' is defined twice": parsed("(float x) => (float y) { y = Neg(x) y = Abs(x) }"),
    "input 'x' has the unsupported type string": parsed("(string x) => (string y) {y=Identity(x)}"),
    "input 'x' is of the kind sequence of sequence": parsed(
        "(seq(seq(float)) x) => (float y) { y = Identity(x) }"
    ),
    "but 8 are stored": edited(lambda graph: graph.initializer[0].dims.append(2**40)),
    "negative shape": edited(lambda graph: graph.initializer[0].dims.extend([-1, -1])),
    "no outputs": edited(lambda graph: graph.ClearField("output")),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_explained(tmp_path, words):
    path = tmp_path / "bad.onnx"
    path.write_bytes(BAD_FILES[words])
    with pytest.raises(kr.ModelError, match=f"bad.onnx': .*{words}"):
        kr.load(path)


def test_a_source_that_is_no_model_file_is_explained(tmp_path):
    for source, words in (
        (tmp_path / "absent", "No such file"),
        (tmp_path, "a folder"),
        (3, "int"),
    ):
        with pytest.raises(kr.ModelError, match=words):
            kr.load(source)
    (tmp_path / "model.json").write_text("{}")
    with pytest.raises(kr.ModelError, match=r"TF\.js"):
        kr.load(tmp_path)


def test_a_file_cut_off_anywhere_is_refused():
    for length in range(len(SCALE)):
        with pytest.raises(kr.ModelError):
            kr.load(SCALE[:length])


def test_a_damaged_byte_never_escapes_as_another_error(rng):
    text = "(float[1,1,3] x) => (float[] y) { c = Conv<pads=[1,1]>(x, w) y = Softmax<axis=2>(c) }"
    data, refused = parsed(text, w=[[[1.0, 2.0]]]), 0
    for position in range(len(data)):
        for byte in (0, 255, *rng.integers(1, 128, 3)):
            damaged = bytearray(data)
            damaged[position] = byte
            try:
                kr.load(damaged, backend="reference").run({"x": np.ones((1, 1, 3))})
            except kr.KernelryError:
                refused += 1
    assert refused > len(data)


def test_all_unsupported_ops_are_listed_at_once():
    data = parsed(
        """(float[2,2] x) => (float y) {
            a = Binarizer(x) b = Binarizer(a) c = com.example.Relu(b) y = Neg<speed=1>(c)
        }"""
    )
    listed = "Binarizer (2 nodes), Neg with the attribute speed (1 node), com.example.Relu (1 node)"
    with pytest.raises(kr.ModelError) as caught:
        kr.load(data)
    assert listed in str(caught.value)


def python(script, tmp_path):
    (tmp_path / "model.onnx").write_bytes(SCALE)
    command = [sys.executable, "-W", "error", "-c", f"import sys, kernelry as kr\n{script}"]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)


def test_loading_skips_the_onnx_package_and_leaves_it_usable(tmp_path):
    script = """
kr.load("model.onnx")
assert not {"onnx", "ml_dtypes"} & sys.modules.keys()
import onnx, pickle
proto = pickle.loads(pickle.dumps(onnx.load("model.onnx")))
onnx.checker.check_model(proto)
print(kr.load(proto.SerializeToString(), backend="reference")([1, 2]).numpy())
"""
    done = python(script, tmp_path)
    assert (done.stdout, done.stderr) == ("[2. 6.]\n", "")


def test_a_missing_onnx_package_says_what_to_install(tmp_path):
    done = python("sys.modules['onnx'] = None\nkr.load('model.onnx')", tmp_path)
    assert "ModelError" in done.stderr
    assert "pip install 'kernelry[onnx]'" in done.stderr
