"""Models that take shapes from their inputs' values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelry as kr
from kernelry.formats.program import Program, Step, TensorInfo
from support.onnx_models import onnx_runtime, parsed

RESHAPE = "(float[12] x, int64[2] s) => (float[] y) { r = Relu(x) y = Reshape(r, s) }"
# Two pauses, with a variable, a shape and a folded weight alive across them.
CHAIN = """(float[n,70] x, float[1] k) => (float[] y, float[] early) {
    size = Shape(x)
    turned = Transpose(w)
    early = Relu(x)
    doubled = Add(k, k)
    count = Cast<to=7>(doubled)
    top = Slice(early, zero, count)
    product = MatMul(top, turned)
    rows = Slice(size, zero, one)
    more = Add(count, rows)
    repeats = Concat<axis=0>(more, one)
    y = Tile(product, repeats)
}"""


def test_each_value_gives_its_own_answer(load):
    model, x, s = load(RESHAPE), np.arange(12, dtype=np.float32), np.zeros(2, np.int64)
    for shape in ([3, 4], [2, 6], [3, 4], [-1, 1], [2, 6]):
        s[:] = shape  # the same array each time: nothing may keep a view of it
        x += 1
        assert_array_equal(model.run({"x": x, "s": s})["y"], x.reshape(shape), strict=True)


def test_a_bad_value_does_not_spoil_the_next_run(load):
    model = load(RESHAPE)
    with pytest.raises(kr.ShapeError, match=r"Reshape node 'y'.*\(5, 5\)"):
        model(np.ones(12), [5, 5])
    assert model(np.ones(12), [4, 3]).shape == (4, 3)


def test_several_pauses_match_onnx_runtime(load, rng):
    weights = {"w": rng.random((80, 70), np.float32), "zero": [0], "one": [1]}
    model = load(CHAIN, **weights)
    for rows, k in ((4, 1.0), (4, 0.5), (3, 1.0), (4, 1.2), (4, 0.0), (4, 1.0)):
        feeds = {"x": rng.standard_normal((rows, 70), np.float32), "k": np.float32([k])}
        expected = onnx_runtime(parsed(CHAIN, **weights), feeds)
        for results in (model.run(feeds).values(), model.trace(feeds)(*feeds.values())):
            for got, want in zip(results, expected, strict=True):
                assert_allclose(np.asarray(got), want, rtol=1e-5, strict=True)


def test_a_folded_weight_stays_constant_after_a_pause(rng):
    model = kr.load(parsed(CHAIN, w=rng.random((80, 70), np.float32), zero=[0], one=[1]))
    graph = model.trace({"x": np.ones((4, 70)), "k": [1.0]})
    (product,) = (node for node in graph.nodes if "MatMul" in node.op)
    assert product.inputs["b"].is_constant


def test_shape_arithmetic_needs_no_data(load):
    model = load(
        """(float[n,6] x) => (float[] y) {
            size = Shape(x) half = Div(size, by) more = Concat<axis=0>(half, rest)
            y = Reshape(x, more)
        }""",
        by=[1, 2],
        rest=[-1],
    )
    for rows in (1, 5):
        assert kr.jit(model)(np.ones((rows, 6), np.float32)).shape == (rows, 3, 2)


def test_under_jit_a_value_is_never_baked_in(load):
    model, x = load(RESHAPE), np.ones(12, np.float32)
    with pytest.raises(kr.KernelryError, match=r"takes a shape from its inputs' values"):
        kr.jit(model)(x, np.array([3, 4]))
    with_static_shape = kr.jit(lambda x, rows: model(x, [rows, -1]))
    assert [with_static_shape(x, rows).shape for rows in (3, 2)] == [(3, 4), (2, 6)]


def test_under_vmap_a_shape_cannot_come_from_a_mapped_value(load):
    with pytest.raises(kr.KernelryError, match=r"vmap: .*Reshape.* None in in_axes"):
        kr.vmap(load(RESHAPE))(np.ones((2, 12), np.float32), np.array([[3, 4], [2, 6]]))


def test_a_step_may_read_what_it_computes_and_is_traced_once_for_each_value():
    traced = []

    def repeat(x, counts):
        y = kr.tile(x * 2, int(kr.max(counts)))
        traced.append(y.shape)
        return y

    infos = [TensorInfo("x", (1,), kr.float32), TensorInfo("counts", (2,), kr.int64)]
    steps = [Step("repeat", ("x", "counts"), ("y",), repeat)]
    program = Program(infos, [TensorInfo("y", None, None)], {}, steps)
    model = kr.Model(program, optimize=True, backend=None)
    for x, counts in ((1, [1, 2]), (2, [3, 0]), (3, [2, 0]), (4, [3, 1])):
        assert model([x], counts).numpy().tolist() == [2 * x] * max(counts)
    assert traced == [(2,), (3,)]


def test_endless_new_values_take_bounded_memory(load):
    model = load("(float[1] x, float[1] v) => (float[] y) { y = Pad(x, pads, v) }", pads=[0, 1])
    counts = []
    for values in (range(300), range(300, 400)):
        for v in values:
            assert model.run({"x": [1], "v": [v]})["y"].tolist() == [1, v]
        counts.append(kr.memory().num_tensors)
    assert counts[1] <= counts[0]


@pytest.mark.parametrize(
    "body",
    [
        "at = NonZero(keep) rows = Transpose(at) y = GatherND(x, rows)",
        "y = Compress(x, keep)",
        "r = Round(x) kept, first, inverse, counts = Unique<sorted=0>(r) y = Gather(x, first)",
        "n = Cast<to=7>(keep) k = ReduceSum(n) y, at = TopK(x, k)",
    ],
)
def test_a_shape_may_depend_on_data(backend, load, rng, body):
    text = f"(float[n] x) => (float[] z) {{ keep = Greater(x, zero) {body} z = Neg(y) }}"
    model = load(text, zero=0.0)
    for x in ([1, -2, 3], [-1, 5, 7], [-1, -1, -1], [4, 4, 2], [2, -2, 1], rng.normal(0, 3, 5000)):
        feeds = {"x": np.float32(x)}
        (expected,) = onnx_runtime(parsed(text, zero=0.0), feeds)
        assert_array_equal(model.run(feeds)["z"], expected, strict=True)


def test_inputs_with_the_same_count_share_a_plan(load):
    model = load("(float[3] x) => (int64[] y) { y = NonZero(x) }")
    model.run({"x": [1, 0, 1]})
    before = kr.memory()
    for first in range(1, 20):
        assert model.run({"x": [0, first, 1]})["y"].tolist() == [[1, 2]]
    assert kr.memory() == before


@pytest.mark.parametrize("reads", [3, 20])
def test_a_step_may_read_many_values_in_any_order(reads):
    def total(x):
        parts = [x * i for i in range(reads)]
        return x + sum(float(parts[i]) for i in (*range(1, reads, 2), *range(0, reads, 2)))

    info, steps = TensorInfo("x", (), kr.float32), [Step("total", ("x",), ("y",), total)]
    program = Program([info], [TensorInfo("y", None, None)], {}, steps)
    model = kr.Model(program, optimize=True, backend=None)
    for x in (1, 2, 0, 1):
        assert float(model(x)) == x + x * sum(range(reads))


PAD = "(float[2] x, float v) => (float[4] y) { a = Pad(x, pads, v) y = Mul(a, v) }"
LOOP = """(float[2] x) => (float[2] y) {
    y = Loop("", "", x) <body = step (int64 i, bool go, float[2] old) => (bool more, float[2] new) {
        new = Add(old, old) sum = ReduceSum<keepdims=0>(new) more = Less(sum, limit)
    }>
}"""
KEPT_SCORES = """(float[1,1,2] s) => (float[] y) {
    rows = NonMaxSuppression(boxes, s, most) at = Gather<axis=1>(rows, two)
    y = Gather<axis=2>(s, at)
}"""


def test_a_gradient_through_a_value_that_is_read_is_refused(load):
    pad = load(PAD, pads=[1, 1])
    with pytest.raises(kr.KernelryError, match=r"Pad node .* being differentiated"):
        kr.grad(lambda v: kr.sum(pad([1, 2], v)))(kr.asarray(np.float32(3)))


def test_a_gradient_reaches_the_scores_that_suppression_keeps(load):
    scores = load(KEPT_SCORES, boxes=[[[0.0, 0, 1, 1], [0, 0, 1, 1.1]]], most=[2], two=2)
    gradient = kr.grad(lambda x: kr.sum(scores(x)))
    assert gradient(np.float32([[[0.9, 0.8]]])).tolist() == [[[1, 0]]]
    assert gradient(np.float32([[[0.7, 0.8]]])).tolist() == [[[0, 1]]]


def test_a_gradient_passes_by_a_value_that_is_read(load):
    pad, x = load(PAD, pads=[1, 1]), kr.asarray(np.float32([1, 2]))
    assert kr.grad(lambda x: kr.sum(pad(x, 3)))(x).tolist() == [3, 3]
    loop = load(LOOP, limit=20.0)
    assert kr.grad(lambda x: kr.sum(loop(x)))(x).tolist() == [8, 8]
