"""Formulas with reductions along their rows, and reductions alone."""

import numpy as np
import pytest

import kernelry as kr
from support.layer_cases import normal
from support.plan_steps import BACKENDS, run_steps

pytestmark = pytest.mark.parametrize("backend", BACKENDS, indirect=True)
ROW = {"axis": -1, "keepdims": True}


def layer_norm(xp, x, scale, offset):
    if xp is kr:
        return kr.nn.layer_norm(x, scale, offset)
    centered = x - x.mean(**ROW)
    return centered / np.sqrt(x.var(**ROW) + 1e-5) * scale + offset


def log_softmax(xp, x):
    return kr.nn.log_softmax(x) if xp is kr else x - np.logaddexp.reduce(x, **ROW)


FUSED = {
    "rms norm": lambda xp, x: x * (1 / xp.sqrt(xp.mean(x**2, **ROW) + 1e-6)),
    "unit length": lambda xp, x: x / xp.maximum(xp.sqrt(xp.sum(x * x, **ROW)), 1e-12),
    "log softmax": log_softmax,
    "range": lambda xp, x: (x - xp.min(x, **ROW)) / (xp.max(x, **ROW) - xp.min(x, **ROW)),
    "a reduction comes last": lambda xp, x: xp.sum(xp.abs(x - xp.mean(x, **ROW)), axis=-1),
    "a slice": lambda xp, x: (y := x[1:, ::-2, 3:]) - xp.mean(y, **ROW),
}
APART = {
    "the mean is a result": lambda xp, x: (x - (m := xp.mean(x, **ROW)), m),
    "the terms are a result": lambda xp, x: (x / xp.sum(t := x * x, **ROW), t),
    "another axis": lambda xp, x: x - xp.mean(x, axis=1, keepdims=True),
    "two axes": lambda xp, x: x - xp.mean(x, axis=(1, 2), keepdims=True),
    "the axis is dropped": lambda xp, x: x[0] - xp.mean(x[0], axis=-1),
    "the mean is stretched": lambda xp, x: x - xp.mean(x[:1], **ROW),
    "a transposition": lambda xp, x: x.mT - xp.mean(x.mT, **ROW),
}


@pytest.mark.parametrize("length", [16, 59, 384, 2100])
def test_layer_norm_is_one_step(backend, rng, length):
    x, scale, offset = normal(rng, 2, 5, length) + 30, *normal(rng, 2, length)
    x[0, 1, -1], x[0, 2, 0], x[0, 3] = np.nan, np.inf, 0
    assert run_steps(layer_norm, x, scale, offset) == ["LayerNorm"]


@pytest.mark.parametrize("name", FUSED)
def test_other_formulas_of_a_row_are_one_step(backend, rng, name):
    x = normal(rng, 3, 41, 41)
    x[1, 2, 7] = np.nan
    assert len(run_steps(FUSED[name], x)) == 1


@pytest.mark.parametrize("name", APART)
def test_near_misses_keep_their_meaning(backend, rng, name):
    assert len(run_steps(APART[name], normal(rng, 3, 41, 41))) > 1


@pytest.mark.parametrize("axes", [(1, 2), (0, 1, 2), (2, 3), (0, 1, 2, 3), (1, 3)])
def test_a_variance_over_any_axes_stores_no_terms(backend, rng, axes):
    def function(xp, x):
        centred = x - xp.mean(x, axis=axes, keepdims=True)
        return centred / xp.sqrt(xp.mean(centred * centred, axis=axes, keepdims=True) + 1e-5) * 2

    with kr.flags.override(num_threads=1):
        steps = run_steps(function, normal(rng, 2, 9, 7, 19) + 30)
    assert "Sub" not in steps
    # Two means, the deviations and the result; axes that are apart must be brought together.
    assert len(steps) == 4 or axes == (1, 3)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("axis", [0, 1, 2, None])
def test_terms_may_broadcast_and_be_strided(backend, rng, axis, threads):
    def function(xp, x, y, z):
        return xp.sum(xp.tanh(x[:, ::2] * y), axis=axis), xp.max(x + z.mT, axis=axis)

    with kr.flags.override(num_threads=threads):
        run_steps(function, normal(rng, 3, 14, 11), normal(rng, 7, 1), normal(rng, 11, 14))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(2, 1030, 19), (1, 13, 4500), (700, 3, 2)])
@pytest.mark.parametrize("name", ["mean", "max"])
def test_columns_of_any_length_and_number(backend, rng, name, shape, threads):
    x = normal(rng, *shape)
    x[0, -1, 1] = np.nan
    with kr.flags.override(num_threads=threads):
        run_steps(lambda xp, x: getattr(xp, name)(x, axis=1), x)
