"""Graphs, models and jitted functions as pickles and as copies."""

import copy
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import kernelry as kr
from support.onnx_models import floats, onnx_runtime, parsed
from support.tfjs.graph_models import node, placeholder, write

BRANCHING = """(float[N, 64] x, bool c) => (float[N, 64] y) {
    k = Constant<value = float[1] {3}>()
    p = MatMul(x, w)
    y = If(c) <
        then_branch = a () => (float[N, 64] t) <float[1] s = {2}> { t = Mul(p, s) },
        else_branch = b () => (float[N, 64] e) { e = local.Shift(p, k) }>
}
<domain: "local", opset_import: ["": 17]>
Shift (v, by) => (z) { one = Constant<value = float[1] {1}>() u = Add(v, by) z = Add(u, one) }
"""


def unpickled(thing):
    return pickle.loads(pickle.dumps(thing))


each_way = pytest.mark.parametrize("duplicate", [unpickled, copy.copy, copy.deepcopy])


@each_way
def test_an_onnx_model_that_has_run_outlives_its_files(duplicate, backend, tmp_path):
    data = parsed(BRANCHING, w=floats(64, 64))
    (folder := tmp_path / "model").mkdir()
    external = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(onnx.load_from_string(data), folder / "model.onnx", **external)
    model = kr.load(folder / "model.onnx")
    model.run({"x": floats(2, 64), "c": np.array(True)})
    model.metadata["note"] = "mine"
    shutil.rmtree(folder)
    twin = duplicate(duplicate(model))
    kr.dispose(model)
    assert (twin.inputs, twin.metadata["note"]) == (model.inputs, "mine")
    for c in (True, False):
        feeds = {"x": floats(3, 64), "c": np.array(c)}
        np.testing.assert_allclose(twin.run(feeds)["y"], onnx_runtime(data, feeds)[0], atol=1e-4)


@each_way
def test_a_tfjs_model_that_has_run_outlives_its_files(duplicate, backend, tmp_path):
    w, x = floats(8, 4), floats(3, 8)
    nodes = [placeholder("x", (-1, 8)), node("y", "MatMul", "x", "w")]
    model = kr.load(write(tmp_path / "model", nodes, {"w": w}))
    model(x[:1])
    shutil.rmtree(tmp_path / "model")
    np.testing.assert_allclose(duplicate(model).run({"x:0": x})["y"], x @ w, atol=1e-5)


def test_a_pickled_model_keeps_its_options_and_holds_each_weight_once():
    text = "(float[N, 256] x) => (y) { p = MatMul(x, w) y = Relu(p) }"
    w, x = floats(256, 256), floats(2, 256)
    model = kr.load(parsed(text, w=w), optimize=False, backend="reference")
    twin = unpickled(model)
    assert twin(x).device == "reference"
    assert "Relu" in [node.op for node in twin.trace({"x": x}).nodes]
    assert len(pickle.dumps(twin)) < 1.01 * w.nbytes


def test_a_disposed_model_is_refused():
    model = kr.load(parsed("(float[1] x) => (y) { y = Relu(x) }"))
    kr.dispose(model)
    with pytest.raises(kr.ModelError, match="disposed"):
        pickle.dumps(model)


@each_way
def test_a_graph_keeps_its_nodes_constants_and_nesting(duplicate, backend):
    w, x = floats(80, 80), floats(3, 80)

    def f(batch, twice):
        y = kr.nn.relu(batch["x"] @ kr.asarray(w) * 3)
        return {"y": [kr.concat([y] * (1 + twice)), kr.astype(y > 0, kr.int8)], "w": w, "n": None}

    graph = kr.graph.optimize(kr.graph.trace(f, {"x": x}, True))
    graph({"x": x}, True)
    twin = duplicate(graph)
    assert str(twin) == str(graph)
    result, y = twin({"x": x}, True), np.maximum(x @ w * 3, 0)
    np.testing.assert_allclose(result["y"][0], np.concatenate([y, y]), atol=1e-4)
    np.testing.assert_array_equal(result["y"][1], (y > 0).astype(np.int8), strict=True)
    np.testing.assert_array_equal(result["w"], w)
    assert result["n"] is None


def test_every_public_function_pickles():
    for module in (kr, kr.nn, kr.fused, kr.linalg, kr.fft, kr.random, kr.graph):
        for function in filter(callable, map(vars(module).get, module.__all__)):
            assert unpickled(function) == function


def test_a_jitted_function_pickles_when_its_function_does():
    f = kr.jit(kr.negative)
    f(np.ones(2))
    assert unpickled(f)(np.ones(2)).tolist() == [-1, -1]
    with pytest.raises((pickle.PicklingError, AttributeError), match=r"local|lambda"):
        pickle.dumps(kr.jit(lambda x: x))


def test_decorated_functions_pickle_from_a_module_and_from_a_script(tmp_path):
    decorated = "import kernelry as kr\n@kr.jit\ndef f(x, by=2): return x * by\n"
    (tmp_path / "module.py").write_text(decorated)
    (tmp_path / "script.py").write_text(
        f"""{decorated}
import cloudpickle, module, pickle, subprocess, sys
assert pickle.loads(pickle.dumps(module.f)) is module.f
print(float(pickle.loads(pickle.dumps(f))(1.0)), flush=True)
worker = "import pickle, sys; print(float(pickle.load(sys.stdin.buffer)(2.0)))"
subprocess.run([sys.executable, "-c", worker], input=cloudpickle.dumps(f), check=True)
"""
    )
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py"], timeout=60)
    assert printed.split() == [b"2.0", b"4.0"]


@pytest.mark.parametrize("name", ["graph-1", "onnx-1", "tfjs-1"])
def test_pickles_of_released_forms_still_open(name):
    """Each computes relu(x @ [[1, -2], [3, 4]]). Never remake these: add one for a new form."""
    data = (Path(__file__).parents[2] / "data" / "pickles" / f"{name}.pickle").read_bytes()
    thing = pickle.loads(data)
    assert thing(np.array([[1, 1], [2, 0]], np.float32)).tolist() == [[4, 2], [2, 0]]
    names = {str(text) for _, text, _ in pickletools.genops(pickle.dumps(thing))}
    ours = {name for name in names if name.startswith("kernelry")}
    assert ours in ({"kernelry.graph.pickling"}, {"kernelry.model.pickling"})


def test_a_newer_form_is_refused():
    restore, (version, state) = kr.graph.trace(kr.exp, np.ones(1)).__reduce__()
    with pytest.raises(kr.ModelError, match="Upgrade kernelry"):
        restore(version + 1, state)


def test_pickles_that_name_former_modules_still_open():
    """Made by release 0.1.0, before the engine's files were grouped. Never remake it."""
    things = pickle.loads(
        (Path(__file__).parents[2] / "data/pickles/objects-1.pickle").read_bytes()
    )
    assert things["names"]["kernelry", "Tensor"] is kr.Tensor
    for (module, name), value in things["names"].items():
        assert value == getattr(sys.modules[module], name)
    assert things["jitted"](things["tensor"]).tolist() == [-1, -2]
    assert things["spec"] == kr.Spec((2,), kr.float32)
    assert (things["record"].name, things["kernel"].function) == ("Exp", np.negative)
    assert type(things["memory"]) is type(kr.memory())
    assert type(things["error"]) is kr.ShapeError
