"""Which kernel a branch or a loop becomes, and what works through it."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelry as kr
from support.onnx_models import floats, onnx_runtime, parsed

WEIGHTS = {"zero": 0, "one": 1, "three": 3, "yes": True, "limit": 1e4, "first": [0], "far": 9}
STOPS = "s = ReduceSum<keepdims=0>(w) more = Less(s, limit)"
COUNTS = "j = Add(i, one) more = Less(j, three)"


def loop(trips, body, ys=False, condition="yes"):
    """The body makes `more` and the state `w`."""
    own, outer = (", row", ", rows") if ys else ("", "")
    return f"""(float[m] x, int64 n, bool c) => (y{outer}) {{
        y{outer} = Loop({trips}, {condition}, x) <
            body = step (int64 i, bool go, float[] v) => (bool more, float[] w{own}) {{
                {body} row = Neg(w)
        }}>
    }}"""


def branch(yes, no):
    return f"""(float[m] x, int64 n, bool c) => (y) {{
        y = If(c) <then_branch = a () => (p) {{ {yes} }}, else_branch = b () => (q) {{ {no} }}>
    }}"""


def feeds(n=2, c=True, x=(1, 2)):
    return {"x": np.float32(x), "n": np.array(n), "c": np.array(c)}


def loaded(text, backend="reference"):
    return kr.load(parsed(text, **WEIGHTS), backend=backend)


TRIPLES = "w = Sum(v, v, v) "
GOES = "more = Identity(go)"
INNER = """w = Loop(i, yes, v) <body = inner (int64 k, bool on, float[] a) => (bool up, float[] b) {
    b = Add(a, x) up = Identity(on)
}> """
FORMS = {
    "counted": (loop("n", TRIPLES + GOES, condition="c"), {"Scan"}),
    "no condition": (loop("three", TRIPLES + GOES, True, '""'), {"Scan"}),
    "once": (loop("n", TRIPLES + "more = Not(yes)"), {"Scan"}),
    "computed": (loop('""', TRIPLES + STOPS), {"While"}),
    "computed and counted": (loop("n", TRIPLES + STOPS, condition="c"), {"While"}),
    "stacked": (loop('""', TRIPLES + STOPS, True), {"While", "Scan"}),
    "counter": (loop('""', TRIPLES + COUNTS, True), {"Scan"}),
    "nested": (loop("n", INNER + GOES), {"Scan"}),
    "growing": (loop("n", "w = Concat<axis=0>(v, x) " + GOES), set()),
    "number as shape": (loop("n", "k = Unsqueeze(i, first) w = Tile(x, k) " + GOES), set()),
    "branches": (branch("p = Neg(x)", "q = Mul(x, x)"), {"Cond"}),
    "two shapes": (branch("p = Neg(x)", "q = Concat<axis=0>(x, x)"), set()),
}


@pytest.mark.parametrize(("text", "kernels"), FORMS.values(), ids=FORMS)
def test_each_form_matches_onnx_runtime(text, kernels):
    model = pickle.loads(pickle.dumps(loaded(text)))
    assert {node.op for node in model.trace(feeds()).nodes} & {"Scan", "While", "Cond"} == kernels
    for given in (feeds(), feeds(4, x=[1, 5, 2]), feeds(0), feeds(3, False), feeds(-1), feeds(1)):
        expected = onnx_runtime(parsed(text, **WEIGHTS), given)
        for got, want in zip(model.run(given).values(), expected, strict=True):
            assert_allclose(got, want, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("form", "slope"),
    [("counted", 9), ("computed", 3**8), ("counter", 27), ("nested", 2), ("branches", -1)],
)
def test_gradients(form, slope):
    model = loaded(FORMS[form][0])

    def total(x):
        y = model(x, 2, True)
        return kr.sum(y[0] if isinstance(y, tuple) else y)

    with kr.use_backend("reference"):
        assert kr.grad(total)(np.float32([1, 2])).tolist() == [slope] * 2
        if form != "computed":
            assert kr.grad(kr.jit(total))(np.float32([1, 2])).tolist() == [slope] * 2


@pytest.mark.parametrize("form", ["counted", "computed", "nested", "branches"])
def test_jit_reads_no_condition_and_no_count(form):
    text = FORMS[form][0]
    with kr.use_backend("reference"):
        jitted = kr.jit(loaded(text))
        for given in (feeds(), feeds(3, x=[50, 70]), feeds(c=False)):
            assert_allclose(jitted(given), onnx_runtime(parsed(text, **WEIGHTS), given)[0])


def test_a_loop_of_constants_may_give_a_shape_under_jit():
    text = """(float[1] x) => (y) {
        size = Loop(three, yes, first) <body = step (int64 i, bool go, v) => (bool go, w) {
            w = Add(v, i)
        }>
        y = Expand(x, size)
    }"""
    assert kr.jit(loaded(text))(np.float32([7])).tolist() == [7, 7, 7]


@pytest.mark.parametrize(
    "bad",
    ["q = MatMul(x, limit)", "q = Gather(x, far)", "k = Gather(first, far) q = Cast<to=1>(k)"],
)
def test_a_branch_that_is_not_taken_may_be_invalid(bad):
    model = loaded(branch("p = ReduceSum<keepdims=0>(x)", bad), "cpu")
    assert model.run(feeds())["y"] == 3
    with pytest.raises(kr.ModelError):
        model.run(feeds(c=False))


def test_a_body_may_read_a_value_from_outside():
    text = """(float[m] x, int64[1] k) => (y) {
        doubled = Add(x, x)
        y = Loop(three, yes, x) <body = step (int64 i, bool go, v) => (bool go, w) {
            u = Add(v, doubled) long = Tile(u, k) s = ReduceSum(long) w = Add(u, s)
        }>
    }"""
    model = loaded(text)
    for k in (2, 3, 0, 1, 4):
        x = expected = np.arange(k + 2, dtype=np.float32)
        for _ in range(3):
            expected = expected + 2 * x + k * (expected + 2 * x).sum()
        assert_allclose(model.run({"x": x, "k": [k]})["y"], expected, rtol=1e-6)


@pytest.mark.parametrize("state", ["w = Add(v, x) ", "w = Concat<axis=0>(v, x) "])
def test_no_steps_give_rows_of_the_bodys_shape(state):
    rows = loaded(loop("n", state + GOES, True)).run(feeds(0))["rows"]
    assert rows.shape == (0, 4 if "Concat" in state else 2)


def test_a_seed_gives_the_same_rows_unrolled_or_not():
    def rows(state):
        text = f"""(float[1] x) => (rows) {{
            y, rows = Loop(three, yes, x) <body = step (int64 i, bool go, v) => (bool go, w, r) {{
                r = RandomUniform<shape=[2], seed=1.0>() w = {state}
            }}>
        }}"""
        return loaded(text)([1]).numpy()

    scanned = rows("Neg(v)")
    assert len(np.unique(scanned)) == 6
    assert_array_equal(scanned, rows("Concat<axis=0>(v, v)"))


LSTM = '(float[n,2,3] x) => (y) { y = LSTM<hidden_size=4, direction="bidirectional">(x, w, r) }'
LAYER = parsed(LSTM, w=floats(2, 16, 3), r=floats(2, 16, 4))


def test_a_recurrent_layer_is_not_traced_for_a_new_length():
    model = kr.load(LAYER, backend="cpu")
    for n in (3, 4, 9, 200):
        given = {"x": floats(n, 2, 3)}
        with kr.profile() as profile:
            assert_allclose(model.run(given)["y"], onnx_runtime(LAYER, given)[0], atol=1e-4)
        assert n < 5 or not profile.traces


@pytest.mark.parametrize(
    ("data", "given"),
    [
        (LAYER, {"x": floats(3, 2, 3)}),
        (
            parsed(FORMS["counter"][0].replace(", int64 n, bool c", ""), **WEIGHTS),
            {"x": floats(2)},
        ),
    ],
    ids=["LSTM", "Loop"],
)
def test_a_saved_model_is_unrolled(tmp_path, data, given):
    kr.load(data).save(tmp_path, {"x": given["x"].shape})
    results = kr.load(tmp_path, backend="reference").run(given).values()
    for got, want in zip(results, onnx_runtime(data, given), strict=True):
        assert_allclose(got, want, atol=1e-5)
