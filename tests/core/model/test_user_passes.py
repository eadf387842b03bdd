"""`kr.load(passes=)`. The pass changes the answer, so a run that skips it cannot go unnoticed."""

import copy
import pickle

import numpy as np
import pytest

import kernelry as kr
from support.onnx_models import parsed

SINE = parsed("(float[N] x) => (float[N] y) { y = Sin(x) }")
X = np.arange(3, dtype=np.float32)


def sine_to_cosine(graph):
    assert all(type(n) is int for node in graph.nodes for n in node.output.shape)

    def rule(node, new):
        return kr.cos(new[node.inputs["x"]]) if node.op == "Sin" else None

    return kr.graph.rewrite(graph, rule)


def assert_cosine(model, x=X):
    np.testing.assert_allclose(model(x).numpy(), np.cos(x), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"passes": [sine_to_cosine]},
        {"passes": (sine_to_cosine, "simplify"), "optimize": False},
        {"optimize": [sine_to_cosine]},
        {"optimize": sine_to_cosine},
    ],
)
def test_passes_run_for_every_shape(options):
    model = kr.load(SINE, **options)
    for length in (3, 4, 5, 1):
        assert_cosine(model, np.arange(length, dtype=np.float32))
    assert [node.op for node in model.trace({"x": X}).nodes] == ["Cos"]
    assert_cosine(kr.jit(model))


def test_passes_run_after_a_shape_that_data_decides():
    text = """(float[N] x) => (float[M] y) {
        kept = Greater(x, zero)  picked = Compress(x, kept)  y = Sin(picked) }"""
    model = kr.load(parsed(text, zero=0.0), passes=[sine_to_cosine])
    for x in (X, X + 1, np.arange(6, dtype=np.float32)):
        np.testing.assert_allclose(model(x).numpy(), np.cos(x[x > 0]), atol=1e-6)


def test_passes_see_the_optimized_graph():
    seen = []

    def look(graph):
        seen.extend(node.op for node in graph.nodes)
        return graph

    text = "(float[3] x) => (float[3] y) { a = Neg(x) b = Neg(a) y = Sin(b) }"
    kr.load(parsed(text), passes=[look])(X)
    assert seen == ["Sin"]


def test_copies_pickles_and_saved_folders_keep_the_passes(tmp_path):
    model = kr.load(SINE, passes=[sine_to_cosine])
    model.save(tmp_path / "saved", {"x": (3,)})
    assert_cosine(copy.deepcopy(model))
    assert_cosine(pickle.loads(pickle.dumps(model)))
    assert_cosine(kr.load(tmp_path / "saved"))


@pytest.mark.parametrize(
    ("passes", "message"), [(["fuze"], "load: .*'fuse'"), (sine_to_cosine, "Use a list")]
)
def test_bad_passes_are_refused_on_loading(passes, message):
    with pytest.raises(kr.KernelryError, match=message):
        kr.load(SINE, passes=passes)
