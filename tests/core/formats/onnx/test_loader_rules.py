"""Small models on which loaders and optimizers are known to go wrong."""

import gc
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelry as kr

DEFAULTED = "(float x, float w) => (float y) { s = Add(w, one) y = Mul(x, s) }"


def test_an_initializer_that_is_an_input_is_only_a_default(load):
    model = load(DEFAULTED, w=1.0, one=1.0)
    assert [info.name for info in model.inputs] == ["x"]
    for feeds, expected in (({}, 2), ({"w": 4}, 5), ({"w": 6}, 7), ({}, 2)):
        assert model.run({**feeds, "x": 1})["y"] == expected
    assert float(model(1.0, w=4.0)) == 5


def test_before_ir_version_4_it_is_a_constant(load):
    model = load(DEFAULTED, ir_version=3, opset=8, w=1.0, one=1.0)
    assert model.run({"x": 1})["y"] == 2
    with pytest.raises(kr.ModelError, match="no input 'w'"):
        model.run({"x": 1, "w": 4})


@pytest.mark.parametrize(("opset", "expected"), [(11, 0.25), (13, 0.5)])
def test_softmax_follows_the_opset(load, opset, expected):
    model = load("(float[1,2,2] x) => (float[1,2,2] y) { y = Softmax(x) }", opset=opset)
    assert_allclose(model(np.zeros((1, 2, 2))).numpy(), np.full((1, 2, 2), expected))


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ("zero", [0, 5, 7]),
        ("zero, four", [0, 4, 4]),
        ("zero, six", [0, 5, 6]),
        (", six", [-1, 5, 6]),
    ],
)
def test_clip_keeps_its_own_bounds(load, bounds, expected):
    model = load(
        f"(float[] x) => (float[] y) {{ p = MatMul(x, w) s = Add(p, b) y = Clip(s, {bounds}) }}",
        w=[[-2.0, 4.0, 6.0]],
        b=[1.0] * 3,
        zero=0.0,
        four=4.0,
        six=6.0,
    )
    assert_array_equal(model([[1]]).numpy(), [expected])
    assert not {"Maximum", "Minimum"} & {node.op for node in model.trace({"x": [[1]]}).nodes}


@pytest.mark.parametrize("grow", ["ConstantOfShape(size)", "Tile(one, size)", "Expand(one, size)"])
@pytest.mark.parametrize("last", ["Add(x, big)", "Reshape(big, s)"], ids=["whole", "in stages"])
def test_a_large_constant_does_not_become_a_weight(load, grow, last):
    model = load(
        f"(float[1] x, int64[1] s) => (float[] y) {{ big = {grow} y = {last} }}",
        size=[4096, 4096],
        one=[[1.0]],
    )
    before = kr.memory().num_bytes
    graph = model.trace({"x": [1], "s": [-1]})
    assert graph.outputs[0].spec.size == 4096 * 4096
    values = [*graph.outputs, *(value for node in graph.nodes for value in node.operands())]
    assert sum(value.spec.nbytes for value in values if value.is_constant) < 1000
    assert kr.memory().num_bytes - before < 1000


def test_tracing_allocates_no_large_constant(load):
    text = "(float[1] x) => (float[] y) { big = ConstantOfShape(size) y = Add(x, big) }"
    model = load(text, size=[4096, 4096])
    kr.add(1, 2)  # starts the backend
    tracemalloc.start()
    try:
        model.trace({"x": [1]})
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("mode", "expected"), [("SAME_UPPER", [6, 7]), ("SAME_LOWER", [3, 9])])
@pytest.mark.parametrize("axes", [(-1,), (1, -1), (-1, 1)])
def test_same_padding_puts_the_odd_element_where_it_is_told(load, mode, expected, axes):
    conv = f'Conv<auto_pad="{mode}", strides={[2] * len(axes)}>'
    w = np.ones(3, np.float32).reshape(1, 1, *axes)
    model = load(f"(float[] x) => (float[] y) {{ y = {conv}(x, w) }}", w=w)
    y = model(np.reshape([1, 2, 3, 4], (1, 1, *axes)))
    assert_array_equal(y.numpy(), np.reshape(expected, (1, 1, *axes)))


def test_a_negative_pad_before_a_convolution_crops(load):
    text = "(float[1,1,4] x) => (float[] y) { p = Pad(x, pads) y = Conv(p, w) }"
    model = load(text, pads=[0, 0, -1, 0, 0, 0], w=[[[1.0, 1.0]]])
    assert_array_equal(model([[[1, 2, 3, 4]]]).numpy(), [[[5, 7]]])


def test_a_zero_pad_is_not_max_pool_padding(load):
    pool = "MaxPool<kernel_shape=[2], strides=[2]>"
    text = f"(float[1,1,2] x) => (float[] y) {{ p = Pad(x, pads) y = {pool}(p) }}"
    assert_array_equal(load(text, pads=[0, 0, 1, 0, 0, 1])([[[-3, -2]]]).numpy(), [[[0, 0]]])


def test_batch_norm_uses_its_own_epsilon(load):
    norm = "BatchNormalization<epsilon=0.01>(c, one, zero, zero, zero)"
    text = f"(float[1,1,1] x) => (float[] y) {{ c = Conv(x, w) y = {norm} }}"
    model = load(text, w=[[[1.0]]], one=[1.0], zero=[0.0])
    assert_allclose(model([[[1]]]).numpy(), [[[10]]], rtol=1e-6)


def test_outputs_keep_their_names(load):
    outputs = "(float[] r, float[] c, float[] same)"
    text = f"(float[1,1,2] x) => {outputs} {{ c = Conv(x, w) r = Relu(c) same = Identity(r) }}"
    results = load(text, w=[[[1.0]]]).run({"x": [[[-1, 2]]]})
    found = [(name, y.ravel().tolist()) for name, y in results.items()]
    assert found == [("r", [0, 2]), ("c", [-1, 2]), ("same", [0, 2])]


def test_disposing_of_an_output_that_is_a_weight_spares_the_model(load):
    model = load("(float[2] x) => (float[2] w, float[2] y) { y = Identity(x) }", w=[1.0, 2.0])
    x = kr.asarray([3.0, 4.0])
    kr.dispose(model(x))
    assert [y.numpy().tolist() for y in model(x)] == [[1, 2], [3, 4]]


def test_disposing_of_a_model_frees_every_weight(load, rng):
    gc.collect()  # what earlier tests left
    before = kr.memory()
    model = load(
        """(float[n,16,8,8] x, int64[1] s) => (float[] y) {
            a = Conv(x, w) b = Mul(a, three) c = Conv(b, w) y = Reshape(c, s)
        }""",
        w=rng.random((16, 16, 3, 3), np.float32),
        three=3.0,
    )
    results = [model(np.ones((batch, 16, 8, 8)), [-1]) for batch in (1, 2)]
    assert kr.memory().num_bytes > before.num_bytes
    kr.dispose([model, results])
    assert kr.memory() == before
    with pytest.raises(kr.ModelError, match="was disposed"):
        model(np.ones((1, 16, 8, 8)), [-1])


def test_a_dropped_model_is_freed_without_the_collector(load):
    before = kr.memory()
    model = load(
        "(float[2] x, int64[1] s) => (float[] y) { a = Add(x, w) y = Reshape(a, s) }", w=1.0
    )
    model.run({"x": [1, 2], "s": [2]})
    del model
    assert kr.memory() == before
