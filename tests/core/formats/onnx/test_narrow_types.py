"""float16 and quantized models, whose plans compute in float32."""

import numpy as np
import pytest

import kernelry as kr
from support.onnx_models import floats, onnx_runtime, parsed


def run_compiled(data, feeds, backend):
    """The outputs, and the names of the kernels that ran outside a plan."""
    model = kr.load(data, backend=backend)
    model.run(feeds)
    with kr.profile() as profile:
        outputs = model.run(feeds)
    return [*outputs.values()], [r.name for r in profile.records if r.reason != "compiled"]


@pytest.mark.parametrize("backend", ["cpu", "wasm"])
def test_float16_is_rounded_at_the_ends_of_a_plan(backend):
    x, w, b = (floats(*shape).astype(np.float16) for shape in ((9, 40), (40, 24), (24,)))
    data = parsed(
        """(float16[n,40] x) => (float16[n,24] h, float16[n,24] y) {
            p = MatMul(x, w) h = Add(p, b) t = Tanh(h) y = Softmax(t)
        }""",
        w=w,
        b=b,
    )
    (h, y), outside = run_compiled(data, {"x": x}, backend)
    exact = x.astype(float) @ w.astype(float) + b
    powers = np.exp(np.tanh(exact))
    assert h.dtype == y.dtype == np.float16
    np.testing.assert_allclose(h, exact, rtol=2**-11, atol=1e-5)
    np.testing.assert_allclose(y, powers / powers.sum(-1, keepdims=True), rtol=2**-11, atol=1e-6)
    assert not outside


def test_float16_still_rounds_where_that_decides(load):
    model = load(
        """(float[n] x, float16[n] h) => (float[n] back, float16[n] whole, bool[n] reached) {
            there = Cast<to=10>(x) back = Cast<to=1>(there)
            p = Mul(h, thirty) whole = Floor(p) reached = GreaterOrEqual(p, three)
        }""",
        thirty=np.float16(30),
        three=np.float16(3),
    )
    for n in (2, 3, 4):  # 30 times float16's 0.1 is just under 3, and rounds to it
        x = np.float32([0.1, 1e6, 1e-9, 2049])[:n]
        back, whole, reached = model(x, np.full(n, 0.1, np.float16))
        np.testing.assert_array_equal(back, np.float32([0.099975586, np.inf, 0, 2048])[:n])
        np.testing.assert_array_equal(whole, 3)
        np.testing.assert_array_equal(reached, True)


@pytest.mark.parametrize("backend", ["cpu", "wasm"])
def test_a_dynamically_quantized_layer_is_one_plan(backend):
    data = parsed(
        """(float[5,700] x) => (float[5,24] y) {
            q, scale, zero = DynamicQuantizeLinear(x)
            sums = MatMulInteger(q, w, zero, w_zero) f = Cast<to=1>(sums) y = Mul(f, scale)
        }""",
        w=np.random.default_rng(0).integers(256, size=(700, 24), dtype=np.uint8),
        w_zero=np.uint8(120),
    )
    feeds = {"x": floats(5, 700)}
    (y,), outside = run_compiled(data, feeds, backend)
    np.testing.assert_allclose(y, onnx_runtime(data, feeds)[0], rtol=1e-6)
    assert not outside
    sums = kr.load(data).run(feeds, ["sums", "f"])
    np.testing.assert_array_equal(sums["sums"], sums["f"])


@pytest.mark.parametrize("zeros", [", zero, w_zero", ", zero", ""])
def test_a_dynamically_quantized_convolution_is_one_plan(zeros):
    data = parsed(
        f"""(float[1,16,9,9] x) => (float[1,8,9,9] y) {{
            q, scale, zero = DynamicQuantizeLinear(x)
            sums = ConvInteger<pads=[1, 1, 1, 1]>(q, w{zeros})
            f = Cast<to=1>(sums) y = Mul(f, scale)
        }}""",
        w=np.random.default_rng(0).integers(256, size=(8, 16, 3, 3), dtype=np.uint8),
        w_zero=np.uint8(120),
    )
    feeds = {"x": floats(1, 16, 9, 9)}
    (y,), outside = run_compiled(data, feeds, "cpu")
    (expected,) = onnx_runtime(data, feeds)
    np.testing.assert_allclose(y, expected, atol=1e-5 * abs(expected).max())
    assert not outside


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("r = Round(x) c = Clip(r, low, high)", [0, 2, 4, 100]),
        ("c = Clip(x, low, high)", [0, 1, 3, 100]),
        ("r = Round(x) s = Add(r, half) c = Clip(s, low, high)", [0, 2, 4, 100]),
        ("r = Round(x) c = Clip(r, half, high)", [0, 2, 4, 100]),
    ],
)
def test_a_cast_through_integers_still_truncates(load, steps, expected):
    text = f"(float[4] x) => (float[4] y) {{ {steps} i = Cast<to=2>(c) y = Cast<to=1>(i) }}"
    model = load(text, low=0.0, high=100.0, half=0.5)
    np.testing.assert_array_equal(model([-3, 1.7, 3.5, 300]), expected)


@pytest.mark.parametrize("compared", ["Identity(p)", "Transpose(p)"])
def test_all_readers_of_a_compared_float16_agree_on_it(load, compared):
    model = load(
        f"""(float16[2,1] x) => (bool[] reached, float16[2,1] y) {{
            p = Mul(x, thirty) q = {compared} reached = GreaterOrEqual(q, three)
            d = Sub(p, three) y = Sqrt(d)
        }}""",
        thirty=np.float16(30),
        three=np.float16(3),
    )
    reached, y = model(np.full((2, 1), 0.1, np.float16))
    assert reached.numpy().all()
    np.testing.assert_array_equal(y, 0)


def test_a_cast_to_float16_rounds_whatever_follows(load):
    model = load("(float[1,2] x) => (y) { h = Cast<to=10>(x) t = Transpose(h) y = Cast<to=1>(t) }")
    np.testing.assert_array_equal(model([[2049, 1e6]]), [[2048], [np.inf]])


def test_integer_sums_stay_exact_as_floats():
    rng = np.random.default_rng(0)
    data = parsed(
        """(uint8[1,32,24,24] x, uint8[64,64] a) => (y, levels) {
            sums = ConvInteger<pads=[1, 1, 1, 1]>(x, w) y = Cast<to=1>(sums)
            s = MatMulInteger(a, b, zero, zero) f = Cast<to=1>(s)
            levels = QuantizeLinear(f, ten, zero)
        }""",
        w=rng.integers(256, size=(32, 32, 3, 3), dtype=np.uint8),
        b=rng.integers(125, 132, (64, 64), np.uint8),
        zero=np.uint8(128),
        ten=10.0,
    )
    feeds = {
        "x": rng.integers(256, size=(1, 32, 24, 24), dtype=np.uint8),
        "a": rng.integers(120, 137, (64, 64), np.uint8),
    }
    for y, expected in zip(
        kr.load(data).run(feeds).values(), onnx_runtime(data, feeds), strict=True
    ):
        np.testing.assert_array_equal(y, expected)
