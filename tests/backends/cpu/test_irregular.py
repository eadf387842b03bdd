"""cpu's numba kernels, at sizes that reach them, beside NumPy's."""

import subprocess
import sys

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.execution.dispatch import as_tuple
from kernelry.engine.registry.ops import op_named
from kernelry.graph import optimizer
from support.classical_models import forest, model, node, rows
from support.onnx_models import onnx_runtime, parsed

FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(autouse=True)
def _no_small_route():
    with kr.flags.override(small_route=False):
        yield


def assert_like_numpy(name, inputs, attrs):
    with kr.use_backend("cpu"), kr.profile() as profile:
        results = as_tuple(kr.run_kernel(name, inputs, attrs))
    assert [(r.name, r.route, r.backend) for r in profile.records] == [(name, "native", "cpu")]
    with kr.use_backend("reference"):
        expected = as_tuple(kr.run_kernel(name, inputs, attrs))
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got.numpy(), want.numpy(), strict=True)


def boxes(rng, *shape):
    """Whole corners in any order, so that some boxes are empty and some overlaps tie."""
    return rng.integers(0, 40, (*shape, 1)) + rng.integers(0, 9, (*shape, 4))


SCORES = {
    "spread": lambda rng, shape: rng.random(shape),
    "tied": lambda rng, shape: rng.integers(0, 4, shape) / 4,
    "equal": lambda rng, shape: np.full(shape, 0.75),
    "extreme": lambda rng, shape: rng.choice([np.nan, np.inf, -np.inf, 0.5, 0.6, 3e38], shape),
}


@FLOATS
@pytest.mark.parametrize("scores", SCORES.values(), ids=SCORES)
def test_suppression(rng, dtype, scores):
    for limit, least, inclusive in ((5, 0.5, False), (301, None, True), (70, np.inf, False)):
        given = {"boxes": boxes(rng, 2, 301), "scores": scores(rng, (2, 3, 301))}
        given |= {"iou_threshold": 0.25} | ({} if least is None else {"score_threshold": least})
        inputs = {name: np.asarray(x, dtype) for name, x in given.items()}
        assert_like_numpy("NonMaxSuppression", inputs, {"limit": limit, "inclusive": inclusive})


DETECTOR = """(float[1, 600, 4] boxes, float[1, 3, 600] logits) => (int64[] kept, float[] y) {
    scores = Sigmoid(logits)
    kept = NonMaxSuppression<center_point_box = 1>(boxes, scores, limit, overlap, least)
    which = Gather<axis = 1>(kept, two)
    flat = Squeeze(boxes)
    y = Gather(flat, which)
}"""


def test_a_detector_is_traced_once_and_suppresses_once_a_frame(rng, monkeypatch):
    data = parsed(DETECTOR, limit=[50], overlap=[0.3], least=[0.9], two=2)
    detector, counts = kr.load(data, backend="cpu"), set()
    for _ in range(12):
        feeds = {"boxes": np.float32(boxes(rng, 1, 600) + rng.random((1, 600, 4)))}
        feeds["logits"] = rng.standard_normal((1, 3, 600), np.float32)
        with kr.profile() as profile:
            results = detector.run(feeds)
        for got, expected in zip(results.values(), onnx_runtime(data, feeds), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
        assert [r.backend for r in profile.records if r.name == "NonMaxSuppression"] == ["cpu"]
        counts.add(len(results["kept"]))
        if len(counts) == 2:  # the second count has made a template for all others
            monkeypatch.setattr(optimizer, "optimize", None)
    assert len(counts) > 3


@FLOATS
@pytest.mark.parametrize(
    ("shape", "axis", "count"),
    [
        ((50, 3), 0, (30000,)),
        ((50, 67), 0, (40, 30)),
        ((90, 7, 9), 1, (99, 2)),
        ((1100, 999), 1, ()),
    ],
)
def test_scatter_add(rng, dtype, shape, axis, count):
    x, indices = rng.standard_normal(shape), np.asarray(rng.integers(-7, 7, count), np.int32)
    updates = rng.standard_normal(np.take(x, indices, axis).shape)
    inputs = {"x": x.astype(dtype), "indices": indices, "updates": updates.astype(dtype)}
    assert_like_numpy("Scatter", inputs, {"axis": axis, "add": True})
    with kr.use_backend("cpu"), pytest.raises(kr.IndexingError, match="out of range"):
        kr.run_kernel("Scatter", inputs | {"indices": indices + 2000}, {"axis": axis, "add": True})


@FLOATS
def test_the_max_pools_gradient(rng, dtype):
    for _, attrs in [*op_named("MaxPoolGrad").samples(rng)][:5]:
        x = rng.integers(0, 9, (3, 75, 73, 67)).astype(dtype)
        dy = rng.integers(-9, 9, kr.run_kernel("MaxPool", {"x": x}, attrs).shape).astype(dtype)
        assert_like_numpy("MaxPoolGrad", {"x": x, "dy": dy}, attrs)


def test_eager_and_compiled_gradients_break_ties_alike(rng):
    x = rng.integers(0, 3, (4, 64, 64, 32)).astype(np.float32)
    gradient = kr.grad(lambda x: kr.sum(kr.nn.max_pool(x, 3, strides=2, padding="same") ** 2))
    with kr.use_backend("cpu"), kr.profile() as profile:
        np.testing.assert_array_equal(gradient(x).numpy(), kr.jit(gradient)(x).numpy())
    assert [r.backend for r in profile.records if r.name == "MaxPoolGrad"] == ["cpu"]


@pytest.mark.parametrize("aggregate", ["SUM", "MAX"])
@pytest.mark.parametrize(("count", "trees"), [(1, 1100), (37, 60), (2100, 3)])
def test_a_forest_across_the_edges_of_its_tiles(aggregate, count, trees):
    attrs = {"n_targets": 2, "aggregate_function": aggregate, **forest("target", range(2), trees)}
    feeds = {"x": rows(count)}
    data = model([node("TreeEnsembleRegressor", **attrs)], ["y"], feeds["x"])
    with kr.profile() as profile:
        y = kr.load(data, backend="cpu").run(feeds)["y"]
    assert ("TreeEnsemble", "cpu") in {(r.name, r.backend) for r in profile.records}
    np.testing.assert_allclose(y, onnx_runtime(data, feeds)[0], 1e-5, 1e-6 * trees)


WITHOUT_NUMBA = """
import sys
import numpy as np
import kernelry as kr

x = np.ones((1, 8, 32, 32), np.float32)
kr.jit(lambda x: kr.nn.gelu(kr.nn.layer_norm(kr.nn.attention(x, x, x))))(x)
kr.grad(lambda x: kr.sum(kr.nn.max_pool(x, 2)[:, [0, 0]]))(x)
assert "numba" not in sys.modules
sys.modules["numba"] = sys.modules["numba.core"] = None
y = kr.scatter_add(np.zeros((2, 2)), np.zeros(70000, int), 1.0)
assert y.tolist() == [[70000] * 2, [0] * 2]
"""


def test_numba_is_imported_only_where_it_pays_and_numpy_stands_in_if_it_is_broken():
    done = subprocess.run([sys.executable, "-c", WITHOUT_NUMBA], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "numba cannot be imported" in done.stderr
