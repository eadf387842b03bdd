"""ONNX's random operators: their distributions, and that no run repeats another's numbers."""

import math
import os
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.errors import TraceError
from support.onnx_models import one_node, onnx_runtime, parsed

COUNT = 20_000
ZEROS = np.zeros(8, np.float32)
NOISY = "(float[n] x) => (float[n] y) { e = RandomNormalLike(x) y = Add(x, e) }"
SEEDED = """(float[n] x) => (float[n] a, float[n] b, float[n] c) {
    a = RandomUniformLike<seed=3.0>(x) b = RandomUniformLike<seed=3.0>(x) c = RandomUniformLike(x)
}"""
normal_cdf = np.vectorize(lambda y: (1 + math.erf((y - 2) / 3 / math.sqrt(2))) / 2)


def all_differ(arrays):
    return len({np.asarray(array).tobytes() for array in arrays}) == len(arrays)


@pytest.mark.parametrize(("code", "dtype"), [(1, "f4"), (10, "f2"), (11, "f8")])
@pytest.mark.parametrize("like", [False, True])
@pytest.mark.parametrize(
    ("op", "attrs", "cdf"),
    [
        ("RandomNormal", {"mean": 2.0, "scale": 3.0}, normal_cdf),
        ("RandomUniform", {"low": -1.0, "high": 3.0}, lambda y: (y + 1) / 4),
    ],
)
def test_distributions(op, attrs, cdf, like, code, dtype):
    if like:
        data, feeds = one_node(f"{op}Like", np.zeros((2, COUNT // 2), dtype), **attrs)
    else:
        data, feeds = one_node(op, shape=[2, COUNT // 2], dtype=code, **attrs)
    y = kr.load(data).run(feeds)["y0"]
    assert (y.shape, y.dtype) == ((2, COUNT // 2), dtype)
    # Kolmogorov and Smirnov's distance, which chance takes this far once in 10^10 times.
    distance = abs(cdf(np.sort(y.ravel()).astype(float)) - np.arange(COUNT) / COUNT).max()
    assert distance < 0.025


def test_bernoulli():
    p = np.tile(np.float32([0, 0.25, 1]), (COUNT, 1))
    for attrs, dtype in (({}, np.float32), ({"dtype": 9}, bool)):
        data, feeds = one_node("Bernoulli", p, **attrs)
        y = kr.load(data).run(feeds)["y0"]
        assert y.dtype == dtype
        np.testing.assert_allclose(y.mean(axis=0), [0, 0.25, 1], rtol=0.1)


def test_integers_need_a_float_dtype():
    data, feeds = one_node("RandomNormalLike", np.arange(3))
    with pytest.raises(kr.ModelError, match="int64, so it needs a float type"):
        kr.load(data).run(feeds)
    data, feeds = one_node("RandomNormalLike", np.arange(3), dtype=1)
    assert kr.load(data).run(feeds)["y0"].dtype == onnx_runtime(data, feeds)[0].dtype


def test_every_run_is_fresh_at_any_length_and_in_any_thread(load):
    model = load(NOISY)
    assert [info.name for info in model.inputs] == ["x"]
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda n: model.run({"x": ZEROS[:n]})["y"][:4], [8, 7, 6, 5] * 10))
    assert all_differ(runs)


def test_a_model_without_inputs_is_not_folded(load):
    model = load("() => (float[4] y) { e = RandomUniform<shape=[4]>() y = Neg(e) }")
    assert all_differ([model(), model(), model.run({})["y"]])


def test_nodes_iterations_branches_and_calls_of_a_function_differ(load):
    model = load(
        """(float[8] x, bool go) => (float[8] a, float[8] b, float[8] c, float[3,2,8] d) {
            a = local.Noise(x) b = local.Noise(x)
            c = If(go) <then_branch = yes () => (float[8] e) { e = RandomNormalLike(x) },
                        else_branch = no () => (float[8] e) { e = Identity(x) }>
            d = Loop(three, go) <body = outer (int64 i, bool g) => (bool g, float[2,8] rows) {
                rows = Loop(two, g) <body = inner (int64 j, bool h) => (bool h, float[8] row) {
                    row = local.Noise(x)
                }>
            }>
        }
        <domain: "local", opset_import: ["": 17]> Noise (p) => (q) { q = RandomNormalLike(p) }""",
        three=3,
        two=2,
    )
    rows = [row for _ in range(2) for y in model(ZEROS, True) for row in y.numpy().reshape(-1, 8)]
    assert len(rows) == 18
    assert all_differ(rows)


def test_a_shape_may_depend_on_the_noise(load):
    model = load(
        """(float[n] p) => (float[n] kept, int64[1,m] places, float[1,m] later) {
            kept = Bernoulli(p) places = NonZero(kept) later = RandomNormalLike<dtype=1>(places)
        }"""
    )
    runs = [[y.numpy() for y in model(np.full(64, 0.5))] for _ in range(12)]
    for kept, places, _ in runs:
        np.testing.assert_array_equal(places, np.nonzero(kept))
    assert all_differ([later for *_, later in runs])


def test_a_seed_gives_each_loaded_model_the_same_series(load):
    first = load(SEEDED)
    series = [first(ZEROS) for _ in range(3)]
    assert all_differ([y for run in series for y in run])
    for again in (kr.load(parsed(SEEDED)), pickle.loads(pickle.dumps(first))):
        for a, b, c in series:
            got = again(ZEROS)
            np.testing.assert_array_equal(got[:2], (a, b))
            assert all_differ([got[2], c])
    assert all_differ([load(SEEDED.replace("3.0", "3.5"))(ZEROS)[0], series[0][0]])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_draws_its_own(load):
    model, (reader, writer) = load(NOISY), os.pipe()
    model(ZEROS)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child == 0:
        try:
            os.write(writer, model(ZEROS).numpy().tobytes())
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.close(writer)
    with os.fdopen(reader, "rb") as stream:
        theirs = np.frombuffer(stream.read(), np.float32)
    assert theirs.shape == ZEROS.shape
    assert all_differ([theirs, model(ZEROS)])


def test_grad_sees_the_noise_of_its_own_run(load):
    model = load(NOISY.replace("Add", "Mul"))
    x, slopes = kr.asarray(np.arange(8.0, dtype=np.float32)), []
    for _ in range(2):
        value, slope = kr.value_and_grad(lambda x: kr.sum(model(x)))(x)
        np.testing.assert_allclose(value.numpy(), slope.numpy() @ x.numpy(), atol=1e-4)
        slopes.append(slope)
    assert all_differ(slopes)


def test_what_would_freeze_the_noise_is_refused(load, tmp_path):
    model = load(NOISY)
    for f in (model, kr.grad(lambda x: kr.sum(model(x))), lambda x: x + model(ZEROS)):
        with pytest.raises(TraceError, match="RandomNormalLike node 'e' draws random numbers"):
            kr.jit(f)(ZEROS)
    with pytest.raises(kr.ModelError, match="draws random numbers"):
        model.save(tmp_path / "saved", {"x": (8,)})
    assert not (tmp_path / "saved").exists()


def test_the_traced_graph_takes_keys(load):
    run = kr.jit(load(NOISY).trace({"x": ZEROS}))
    first, second = (kr.random.split(kr.random.key(seed)) for seed in (1, 2))
    np.testing.assert_array_equal(run(ZEROS, first), run(ZEROS, first))
    assert all_differ([run(ZEROS, first), run(ZEROS, second)])
