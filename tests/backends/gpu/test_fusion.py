"""What a plan does in one launch, and in none."""

import numpy as np
import pytest

import kernelry as kr
from support import oracles
from support.onnx_models import floats
from support.oracles import assert_close

tunings = pytest.mark.parametrize("tuning", ["local", "registers"])


def launched(function, *arguments):
    jitted = kr.jit(function)
    with kr.profile() as profile:
        result = jitted(*arguments)
    assert {(r.backend, r.reason) for r in profile.records} == {("gpu", "compiled")}
    return result.numpy(), len(profile.records)


def mixed(m, y, row, column, counts):
    """Floats, integers and truths, with every kind of broadcast."""
    z = m.where(y > row, m.tanh(y) * column, m.sin(y)) + m.astype(counts * 3 - 1 >> 1, m.float32)
    return m.maximum(z, 0.25)


@pytest.mark.parametrize("channels", [5, 16])
def test_a_formula_is_one_launch(poisoned, rng, channels):
    shape = (2, 3, channels)
    given = floats(*shape), floats(channels), floats(2, 3, 1), rng.integers(-9, 9, shape, np.int8)
    y, count = launched(lambda *xs: mixed(kr, *xs), *given)
    assert_close(y, mixed(np, *given))
    assert count == 1


@tunings
@pytest.mark.parametrize(("rows", "columns"), [(1, 16), (9, 7), (9, 2)])
def test_a_formula_is_an_epilogue(poisoned, pretend, rng, tuning, rows, columns):
    pretend(work_group=64)
    a, b, counts = (
        floats(1, rows, 6),
        floats(6, columns),
        rng.integers(-9, 9, (1, rows, columns), np.int8),
    )
    rest = floats(columns), floats(rows, 1), counts
    with kr.flags.override(gpu_tuning=tuning):
        y, count = launched(lambda a, *xs: mixed(kr, a @ b, *xs), a, *rest)
    assert_close(y, mixed(np, a.astype(float) @ b, *rest))
    assert count == 1


def test_float16_is_rounded_after_each_op(rng):
    x = np.float16(floats(9, 70) * np.logspace(-5, 3, 9)[:, None])
    x[x == 0] = 1
    y, count = launched(lambda x: (x * x + x) / x, x)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(y, (x * x + x) / x, strict=True)
    assert count == 1


def test_views_launch_nothing(poisoned):
    def function(m, x):
        y = m.reshape(m.permute_dims(x, (1, 0, 2))[::-1, :, 1:5], (3, 2, 2, 2))
        return m.exp(y) + m.broadcast_to(x[0, 0, :2], y.shape)

    y, count = launched(lambda x: function(kr, x), x := floats(2, 3, 7))
    assert_close(y, function(np, x.astype(float)))
    assert count == 1


@tunings
@pytest.mark.parametrize("length", [1, 19])
def test_heads_are_split_and_joined_by_strides(poisoned, pretend, tuning, length):
    pretend(work_group=64)

    def attend(m, attention, x):
        parts = (m.reshape(x[..., i : i + 24], (2, length, 3, 8)) for i in (0, 24, 48))
        y = attention(
            *(m.permute_dims(part, (0, 2, 1, 3)) for part in parts), causal=True, scale=0.5
        )
        return m.reshape(m.permute_dims(y, (0, 2, 1, 3)), (2, length, 24))

    x = floats(2, length, 72)
    with kr.flags.override(gpu_tuning=tuning, gpu_pack=False):
        y, count = launched(lambda x: attend(kr, kr.nn.attention, x), x)
    assert_close(y, attend(np, oracles.attention, x))
    assert count == 1


@tunings
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_softmax_is_one_launch(poisoned, tuning, axis):
    powers = np.exp((x := floats(3, 37, 21)).astype(float))
    with kr.flags.override(gpu_tuning=tuning):
        y, count = launched(lambda x: kr.nn.softmax(x, axis=axis), x)
    assert_close(y, powers / powers.sum(axis, keepdims=True))
    assert count == 1
