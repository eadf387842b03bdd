"""`gelu`, `log_softmax` and `layer_norm`, with their gradients, against formulas in float64."""

import math

import numpy as np
import pytest

import kernelry as kr
from support.oracles import assert_close
from support.routes import assert_compiled

erf = np.vectorize(math.erf)


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def layer_norm(x, axis=-1, epsilon=1e-5):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)


def check_erf(dtype, run):
    sizes = np.concatenate([np.linspace(0, 7, 20011), np.geomspace(1e-30, 1, 500), [1e4, np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)
    found = run(lambda x: kr.run_kernel("Erf", {"x": x}))(x).numpy()
    want = erf(np.float64(x)).astype(dtype)
    np.testing.assert_allclose(found, want, rtol=3 * np.finfo(dtype).eps)
    assert (np.signbit(found) == np.signbit(x))[:-1].all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_erf_is_accurate_to_the_last_places(dtype):
    with kr.use_backend("reference"):
        check_erf(dtype, lambda f: f)


def test_erf_is_as_accurate_in_plans(backend):
    with kr.profile() as profile:
        check_erf(np.float32, kr.jit)
    (record,) = profile.records
    assert_compiled(record)


@pytest.mark.parametrize("wrap", [lambda f: f, kr.jit])
@pytest.mark.parametrize(
    ("oracle", "options"),
    [
        (gelu, {}),
        (log_softmax, {}),
        (log_softmax, {"axis": 0}),
        (layer_norm, {}),
        (layer_norm, {"axis": (1, 2), "epsilon": 0.5}),
    ],
)
def test_values_and_gradients(backend, oracle, options, wrap, rng):
    x, dy, step = np.float32(3 * rng.standard_normal((3, 2, 3, 19)))

    def loss(x):
        y = getattr(kr.nn, oracle.__name__)(x, **options)
        return kr.sum(y * dy), y

    dx, y = wrap(kr.grad(loss, has_aux=True))(x)
    assert y.dtype == dx.dtype == kr.float32
    assert_close(y.numpy(), oracle(np.float64(x), **options), 1e-6)
    ahead, behind = (oracle(x + h * np.float64(step), **options) for h in (1e-6, -1e-6))
    terms = dx.numpy() * np.float64(step)
    assert abs(((ahead - behind) * dy).sum() / 2e-6 - terms.sum()) < 1e-5 * np.linalg.norm(terms)


def test_log_softmax_survives_large_and_masked_logits(backend):
    x = np.array([1000, 0, -np.inf], np.float32)
    assert kr.nn.log_softmax(x).tolist() == [0, -1000, -np.inf]
    assert kr.grad(lambda x: kr.nn.log_softmax(x)[1])(x).tolist() == [-1, 1, 0]


def test_layer_norm_with_parameters_and_a_large_mean(backend, rng):
    x, scale, offset = np.float32(1000 + rng.standard_normal((4, 4))), [1, 2, 3, 4], [0, 1, 0, 1]
    scale, offset = np.float32(scale), np.float32(offset)
    want = layer_norm(np.float64(x)) * scale + offset
    assert_close(kr.nn.layer_norm(x, scale, offset).numpy(), want, 2e-4)
    assert_close(kr.nn.layer_norm(x.T, scale, offset, axis=0).numpy(), want.T, 2e-4)


@pytest.mark.parametrize("oracle", [gelu, log_softmax, layer_norm])
def test_float16_integers_and_empty_arrays(oracle):
    f, x = getattr(kr.nn, oracle.__name__), np.array([[-900, 1, 700]])
    assert f(np.float16(x)).dtype == kr.float16
    for given in (np.float16(x), x):
        assert_close(f(given).numpy(), oracle(np.float64(x)), 1e-3)
    assert f(np.zeros((2, 0), np.float32)).shape == (2, 0)


def test_mistakes_are_named():
    with pytest.raises(kr.ShapeError, match=r"layer_norm: scale \(2,\) does not broadcast"):
        kr.nn.layer_norm(np.ones((2, 3)), np.ones(2))
    with pytest.raises(kr.IndexingError, match="log_softmax: axis 1"):
        kr.nn.log_softmax(np.ones(3), axis=1)
