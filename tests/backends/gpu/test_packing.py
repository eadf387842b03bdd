"""The packed layout changes no result, and costs no repeated work."""

from itertools import product

import numpy as np
import pytest

import kernelry as kr
from support import oracles
from support.oracles import assert_close

SHAPES = [(), (1,), (37,), (3, 5), (2, 32), (2, 3, 17), (1, 3, 2, 7), (2, 1, 3, 1, 5)]
SHAPES += [(2, 3, 1, 2, 3, 3)]


@pytest.fixture(autouse=True)
def packing():
    with kr.flags.override(gpu_pack=True):
        yield


def random(rng, *shape):
    return np.asarray(rng.standard_normal(shape), np.float32)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_every_rank_packs_and_unpacks(poisoned, launches, rng, shape, first, second):
    x = random(rng, *shape)
    with kr.flags.override(gpu_pack=first):
        y = -kr.asarray(x)
    assert (launches[-1]["LANES"] > 1) == first
    with kr.flags.override(gpu_pack=second):
        np.testing.assert_array_equal((y + x + x).numpy(), x)
        np.testing.assert_array_equal(kr.reshape(y, (-1, 1)).numpy(), -x.reshape(-1, 1))
        np.testing.assert_array_equal(kr.jit(kr.negative)(y).numpy(), x)


@pytest.mark.parametrize("other", [(), (1,), (5,), (3, 1), (2, 1, 5), (4, 1, 1, 1)], ids=str)
def test_packed_kernels_broadcast(poisoned, launches, rng, other):
    a, b = random(rng, 2, 3, 5), random(rng, *other)
    np.testing.assert_array_equal(kr.add(a, b).numpy(), a + b)
    np.testing.assert_array_equal(kr.add(b, a).numpy(), a + b)
    assert [launch["LANES"] > 1 for launch in launches] == [True, True]


@pytest.mark.parametrize("pack", [True, False])
def test_padding_lanes_reach_no_result_at_any_odd_size(poisoned, rng, pack):
    for shape in product((1, 2, 3, 5), repeat=3):
        x, channels = random(rng, 1, *shape), shape[2]
        filter, bias = random(rng, 2, 2, channels, 3), random(rng, 3)
        with kr.flags.override(gpu_pack=pack):
            y = -kr.asarray(-x)
            conv = kr.fused.conv2d(y, filter, bias, padding="same")
            depthwise = kr.nn.depthwise_conv2d(y, filter[..., :1], padding="same")
            sums, largest = kr.sum(y, axis=(2, 3)), kr.max(y, axis=1)
        assert_close(conv.numpy(), oracles.conv2d(x, filter, padding="same") + bias)
        assert_close(
            depthwise.numpy(), oracles.depthwise_conv2d(x, filter[..., :1], padding="same")
        )
        np.testing.assert_allclose(sums.numpy(), x.sum((2, 3), np.float64), atol=1e-5)
        np.testing.assert_array_equal(largest.numpy(), x.max(1))


@pytest.mark.parametrize("length", [63, 64, 65, 259, 1025, 4099])
@pytest.mark.parametrize("tuning", ["local", "registers"])
def test_reductions_of_several_passes(poisoned, rng, tuning, length):
    x = random(rng, 2, length)
    with kr.flags.override(gpu_tuning=tuning):
        for given, axis in ((x, 1), (x.T, 0), (x, None)):
            want = given.mean(axis, np.float64)
            np.testing.assert_allclose(kr.mean(given, axis=axis).numpy(), want, atol=1e-6)


def test_a_large_narrow_tensor_is_not_inflated(runtime, rng):
    x = random(rng, 5000, 1)
    runtime.pool.clear()
    np.testing.assert_array_equal(kr.negative(x).numpy(), -x)
    runtime.pool.collect()
    assert runtime.pool.spare_bytes == 2 * x.nbytes


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("optional", [(), ("offset",), ("scale",), ("offset", "scale")], ids=str)
def test_batch_norm_has_its_own_switch(poisoned, launches, rng, optional, packed):
    x = random(rng, 2, 3, 5)
    for shape in ((5,), (), (3, 1), (2, 1, 5), (2, 3, 5)):
        mean, variance = random(rng, *shape), np.abs(random(rng, 3, 5))
        extra = {name: random(rng, *shape) for name in optional}
        with kr.flags.override(gpu_pack_batchnorm=packed):
            y = kr.nn.batch_norm(x, mean, variance, **extra)
        want = (x - mean) * extra.get("scale", 1) / np.sqrt(variance.astype(float) + 1e-3)
        assert_close(y.numpy(), want + extra.get("offset", 0))
    assert {launch["LANES"] > 1 for launch in launches} == {packed}


def test_results_stay_packed_and_fixed_inputs_move_once(launches, rng):
    x, filter, bias = (kr.asarray(random(rng, *s)) for s in ((1, 4, 4, 3), (3, 3, 3, 5), (5,)))
    variance = kr.asarray(np.ones(5, np.float32))

    def layers():
        return -kr.nn.batch_norm(kr.fused.conv2d(x, filter, bias), bias, variance)

    first = layers().numpy()
    launches.clear()
    with kr.profile() as profile:
        second = layers()
    assert [record.bytes_moved for record in profile.records] == [0, 0, 0]
    # The convolution, the two steps of batch norm and the negation: nothing that repacks.
    assert [launch["LANES"] > 1 for launch in launches] == [True] * 4
    np.testing.assert_array_equal(second.numpy(), first)


def random_step(rng, shape):
    """A function of a module, NumPy or kernelry, and an array of `shape`."""
    rank = len(shape)
    axis, order = int(rng.integers(rank)), tuple(map(int, rng.permutation(rank)))
    starts, steps = rng.choice([0, 0, 1, 4, 16], rank) % shape, rng.choice([1, 1, 2, -1], rank)
    index = tuple(slice(int(b), None, int(s)) for b, s in zip(starts, steps, strict=True))
    axes = tuple(i for i in range(rank) if rng.random() < 0.4)
    other = np.ones([n if rng.random() < 0.6 else 1 for n in shape][axis:], np.float32)
    choices = [
        lambda m, x: m.permute_dims(x, order),
        lambda m, x: m.reshape(x, tuple(shape[i] for i in order)),
        lambda m, x: x[index],
        lambda m, x: m.concat([x, -x], axis=axis),
        lambda m, x: m.pad(x, [(0, 0)] * (rank - 1) + [(4 * axis, 1)], constant_values=2),
        lambda m, x: m.sum(x, axis=axes, keepdims=True),
        lambda m, x: m.add(other, x),
        lambda m, x: m.take(x, np.array([-1, 0]), axis=axis),
    ]
    return choices[rng.integers(len(choices))]


def test_seeded_chains_with_packing_switched_at_random(poisoned, rng):
    for _ in range(100):
        shape = (*rng.choice([1, 2, 3], rng.integers(3)), rng.choice([1, 3, 4, 16, 17, 32]))
        want = rng.integers(-5, 5, shape).astype(np.float32)  # whole numbers add up exactly
        got = kr.asarray(want)
        for _ in range(4):
            step = random_step(rng, want.shape)
            with kr.flags.override(gpu_pack=bool(rng.random() < 0.8)):
                got, want = step(kr, got), step(np, want)
        np.testing.assert_array_equal(got.numpy(), want)


def test_a_pooled_zero_keeps_its_sign():
    assert np.signbit(kr.nn.max_pool(np.full((1, 2, 2, 3), -0.0, np.float32), 2).numpy()).all()
