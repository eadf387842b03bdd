"""Reductions and normalizations, against float64."""

import numpy as np
import pytest

import kernelry as kr
from support.oracles import assert_close
from support.routes import run


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_reduction(backend, rng, name):
    x = rng.standard_normal((3, 1, 5, 17)).astype(np.float32)
    for i, axis in enumerate((None, 0, -1, (2, 0), (1, 2, 3), ())):
        options = {"axis": axis, "keepdims": i % 2 == 0}
        want = getattr(np, name)(np.float64(x), **options)
        assert_close(run(name.title(), getattr(kr, name), x, **options), want)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_do_not_drift(backend, axis):
    x = np.full((200_000, 2) if axis == 0 else (2, 200_000), 0.1, np.float32)
    assert_close(run("Mean", kr.mean, x, axis=axis), [0.1, 0.1])


def test_narrow_dtypes_do_not_overflow(backend):
    assert int(kr.sum(np.full(300, 100, np.int8))) == 30_000
    assert float(kr.mean(np.full(300, 1000, np.float16))) == 1000


def test_empty_reductions(backend):
    assert kr.sum(np.zeros((0, 2), np.float32), axis=0).numpy().tolist() == [0, 0]
    assert np.isnan(float(kr.mean(np.zeros(0, np.float32))))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax(backend, rng, axis):
    x = (500 + 4 * rng.standard_normal((3, 5, 33))).astype(np.float32)
    want = np.exp(x - np.logaddexp.reduce(np.float64(x), axis, keepdims=True))
    np.testing.assert_allclose(run("Softmax", kr.nn.softmax, x, axis), want, rtol=2e-5)


@pytest.mark.parametrize("optional", [(), ("offset",), ("scale",), ("offset", "scale")])
@pytest.mark.parametrize("axis", [1, -1])
def test_batch_norm(backend, rng, axis, optional):
    x = rng.standard_normal((2, 3, 5, 3)).astype(np.float32)
    given = {name: rng.random(3, np.float32) for name in ("mean", "variance", *optional)}
    wide = {
        k: np.float64(v)[:, None, None] if axis == 1 else np.float64(v) for k, v in given.items()
    }
    unit = (x - wide["mean"]) / (wide["variance"] + 0.25) ** 0.5
    got = run("FusedBatchNorm", kr.nn.batch_norm, x, **given, epsilon=0.25, axis=axis)
    assert_close(got, unit * wide.get("scale", 1) + wide.get("offset", 0))
