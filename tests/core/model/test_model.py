from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelry as kr
from support.onnx_models import parsed

W = np.arange(6, dtype=np.float32).reshape(3, 2) - 2
DENSE = "(float[n,3] x) => (float[n,2] y) { p = MatMul(x, w) y = Relu(p) }"
PAIR = "(float[2] a, int32[2] b) => (float[2] y, int32[2] z) { y = Neg(a) z = Abs(b) }"


def dense(x):
    return np.maximum(np.asarray(x, np.float64) @ W, 0)


def test_inputs_outputs_and_metadata():
    proto = onnx.load_from_string(parsed("(float[n,?,3,4] x) => (float[] y) { y = Relu(x) }"))
    proto.graph.input[0].type.tensor_type.shape.dim[3].dim_value = -1
    proto.producer_name = "exporter"
    onnx.helper.set_model_props(proto, {"labels": "cat,dog"})
    model = kr.load(proto.SerializeToString())
    (x,), (y,) = model.inputs, model.outputs
    assert (x.name, x.shape, x.dtype) == ("x", (None, None, 3, None), kr.float32)
    assert (y.name, y.shape, y.dtype) == ("y", None, kr.float32)
    assert model.metadata == {"producer_name": "exporter", "opset": 17, "labels": "cat,dog"}
    assert repr(model) == "<Model of 'x' float32[?, ?, 3, ?] -> 'y' float32[...]>"


@pytest.mark.parametrize(
    "x",
    [
        np.arange(6.0).reshape(2, 3),
        [[1, 2, 3]],
        np.arange(24, dtype=np.float32).reshape(4, 6)[::-2, ::2],
        np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3)),
        np.zeros((0, 3), np.float32),
    ],
    ids=["float64", "list", "strided", "big-endian", "empty"],
)
def test_inputs_are_converted(load, x):
    model = load(DENSE, w=W)
    for y in (model.run({"x": x})["y"], model.run({"x": kr.asarray(x)})["y"], model(x).numpy()):
        assert_array_equal(y, dense(x).astype(np.float32), strict=True)


def test_results_belong_to_the_caller(load):
    outputs = "(float[] a, float[] b, float[] c, float[] d, float[] w)"
    nodes = "a = Identity(x) b = Flatten(x) c = Neg(x) d = Flatten(c)"
    text = f"(float[1,2] x) => {outputs} {{ {nodes} }}"
    model, x = load(text, w=[5.0]), np.float32([[1, 2]])
    first, second = model.run({"x": x}), model.run({"x": x})
    for i, y in enumerate(first.values()):
        y[...] = 100 + i
    x += 10
    assert [y.flat[0] for y in first.values()] == [100, 101, 102, 103, 104]
    assert [y.flat[0] for y in second.values()] == [1, 1, -1, -1, 5]
    assert [y.flat[0] for y in model.run({"x": x}).values()] == [11, 11, -11, -11, 5]
    tensor = model(x)[0]
    x += 10
    assert tensor.numpy().tolist() == [[11, 12]]


def test_any_value_can_be_an_output(load):
    model, x = load(DENSE, w=W), np.float32([[3, 0, 1]])
    results = model.run({"x": x}, outputs=["y", "p", "w"])
    assert list(results) == ["y", "p", "w"]
    for got, expected in zip(results.values(), (dense(x), x @ W, W), strict=True):
        assert_array_equal(got, expected)
    with kr.profile() as profile:
        assert_array_equal(model.run({"x": x}, "p")["p"], x @ W)
    assert "Relu" not in {record.name for record in profile.records}
    with pytest.raises(kr.ModelError, match=r"no value 'Y'. Did you mean 'y'"):
        model.run({"x": x}, outputs=["Y"])


def test_a_call_takes_inputs_in_order_by_name_or_in_a_dict(load):
    model, a, b = load(PAIR), [1, 2], [-3, 4]
    for y, z in (model(a, b), model(b=b, a=a), model(a, b=b), model({"b": b, "a": a})):
        assert (y.numpy().tolist(), z.numpy().tolist(), z.dtype) == ([-1, -2], [3, 4], kr.int32)
    with pytest.raises(kr.ModelError, match="Got 3 inputs"):
        model(a, b, b)
    with pytest.raises(kr.ModelError, match="'a' is given twice"):
        model(a, b, a=a)


@pytest.mark.parametrize(
    ("feeds", "error", "words"),
    [
        ({"a": [1, 2]}, kr.ModelError, "'b' is missing"),
        ({"A": [1, 2], "b": [1, 2]}, kr.ModelError, "no input 'A'"),
        (np.ones(2), kr.ModelError, "not a dict"),
        ({"a": [[1, 2]], "b": [1, 2]}, kr.ShapeError, r"'a' has shape \(1, 2\)"),
        ({"a": [1, 2], "b": [1, 2, 3]}, kr.ShapeError, r"'b' has shape \(3,\)"),
        ({"a": [1, 2], "b": [1.5, 2]}, kr.DTypeError, "'b' has float64 values"),
        ({"a": [1, 2], "b": [2**40, 2]}, kr.DTypeError, "int32 cannot hold"),
        ({"a": [1j, 2], "b": [1, 2]}, kr.DTypeError, "'a' has complex128"),
        ({"a": ["1", "2"], "b": [1, 2]}, kr.DTypeError, "'a' has <U1"),
        ({"a": None, "b": [1, 2]}, kr.DTypeError, "'a' has object"),
    ],
)
def test_wrong_inputs_list_what_is_expected(feeds, error, words):
    with pytest.raises(error, match=words) as caught:
        kr.load(parsed(PAIR)).run(feeds)
    assert isinstance(caught.value, kr.ModelError)
    assert "The model takes 'a' float32[2], 'b' int32[2]." in str(caught.value)


def test_a_missing_batch_axis_and_a_ragged_list_are_explained():
    model = kr.load(parsed(DENSE, w=W))
    with pytest.raises(kr.ShapeError, match=r"must be 'x' float32\[\?, 3\]. Add a batch axis"):
        model([1, 2, 3])
    with pytest.raises(kr.ShapeError, match="not a rectangular array"):
        model([[1, 2, 3], [1]])


def test_a_model_works_under_jit_and_trace(load, rng):
    model = load(DENSE, w=W)
    jitted = kr.jit(lambda x: model(x * 2) + 1)
    graph = kr.graph.trace(model, np.ones((4, 3), np.float32))
    for x in rng.standard_normal((2, 4, 3), np.float32):
        assert_allclose(jitted(x).numpy(), dense(x * 2) + 1, atol=1e-5)
        for y in (graph(x), model(x), model.trace({"x": x})(x)[0]):
            assert_allclose(y.numpy(), dense(x), atol=1e-5)


def test_optimize_false_leaves_the_graph_as_it_was_traced():
    data = parsed("(float[1] x) => (float[1] y) { v = Neg(w) y = Add(x, v) }", w=[2.0])
    for optimize, ops in ((False, ["Neg", "Add"]), (True, ["Add"])):
        assert [n.op for n in kr.load(data, optimize=optimize).trace({"x": [1]}).nodes] == ops


def test_a_model_follows_the_current_backend_unless_it_has_its_own():
    data, x = parsed(DENSE, w=W), np.ones((2, 3))
    following, fixed = kr.load(data), kr.load(data, backend="reference")
    for name in ("cpu", "reference"):
        with kr.use_backend(name):
            assert (following(x).device, fixed(x).device) == (name, "reference")
            assert kr.get_backend() == name
    with pytest.raises(kr.BackendError, match="Did you mean 'cpu'"):
        kr.load(data, backend="cpuu")


def test_an_override_reaches_a_model_that_has_already_run():
    model = kr.load(parsed("(float[1] x) => (float[1] y) { y = Exp(x) }"), backend="reference")
    assert float(model([0])) == 1
    kr.register_kernel("Exp", "reference", override=True)(lambda call: np.float32([7]))
    try:
        assert float(model([0])) == 7
    finally:
        kr.unregister_kernel("Exp", "reference")
    assert float(model([0])) == 1


def test_plans_for_new_shapes_share_their_folded_weights(rng):
    text = "(float[n,32,h,w] x) => (float[] y) { c = Conv(x, k) y = Mul(c, two) }"
    model = kr.load(parsed(text, k=rng.random((64, 32, 3, 3), np.float32), two=2.0))
    weights = set()
    for batch in (1, 2):
        graph = model.trace({"x": np.ones((batch, 32, 9, 9))})
        weights |= {node.inputs["filter"]._storage for node in graph.nodes if "Conv" in node.op}
    assert len(weights) == 1


def test_threads_can_share_a_model(load):
    nodes = "p = MatMul(x, w) r = Relu(p) y = Reshape(r, s)"
    model = load(f"(float[n,3] x, int64[1] s) => (float[] y) {{ {nodes} }}", w=W)

    def work(i):
        x = np.full((100 + i % 5, 3), i, np.float32)
        y = model.run({"x": x, "s": [-1 if i % 2 else 2 * len(x)]})["y"]
        assert_array_equal(y, dense(x).ravel())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(200)))
