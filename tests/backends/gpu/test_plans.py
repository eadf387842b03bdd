"""Compiled plans: what they bind once, share and fold, and that their results stay valid."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.registry.backends import device_of
from support import oracles
from support.oracles import assert_close


def random(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def steps(function, *arguments):
    with kr.profile() as profile:
        result = function(*arguments)
    assert {(r.backend, r.reason) for r in profile.records} == {("gpu", "compiled")}
    return result, [record.name for record in profile.records]


@pytest.fixture
def network(rng):
    """A jitted chain of three convolutions, and the same in NumPy."""
    filters = [random(rng, 3, 3, 3, 3) / 4 for _ in range(3)]
    tensors = [kr.asarray(filter) for filter in filters]

    def chain(x, convolve, weights):
        for filter in weights:
            x = convolve(x, filter, padding="same")
        return x

    jitted = kr.jit(lambda x: chain(x, kr.nn.conv2d, tensors))
    return jitted, lambda x: chain(x, oracles.conv2d, filters)


def test_results_outlive_later_calls_of_any_shape(network, rng):
    jitted, oracle = network
    inputs = [random(rng, 1, size, 4, 3) for size in (4, 4, 3, 4, 3)]
    for x, y in zip(inputs, [jitted(x) for x in inputs], strict=True):
        assert_close(y.numpy(), oracle(x))


def test_a_warm_plan_binds_only_what_has_changed(network, runtime, monkeypatch, launches):
    x, other = (kr.asarray(np.ones((1, 4, 4, 3), np.float32), device="gpu") for _ in range(2))
    network[0](x)
    launches.clear()
    bound, bind = [], runtime.bind
    monkeypatch.setattr(runtime, "bind", lambda k, pairs: (bound.extend(pairs), bind(k, pairs)))
    monkeypatch.setattr(runtime.pool, "_create", lambda size: pytest.fail("a new buffer"))
    monkeypatch.setattr(runtime, "finish", lambda: pytest.fail("the host waited"))
    network[0](x)
    assert not bound
    network[0](other)
    assert len({block for _, block in bound}) == 1
    assert not launches


def test_free_lengths_are_compiled_once(monkeypatch, rng):
    backend, graphs = device_of("gpu").backend, []
    monkeypatch.setattr(
        backend, "compile", lambda g, own=backend.compile: graphs.append(g) or own(g)
    )
    jitted = kr.jit(lambda x: kr.exp(x[1:]) - kr.max(x, axis=0), free_axes=0)
    for rows in (5, 9, 5, 5, 30):
        x = random(rng, rows, 3)
        assert_close(jitted(x).numpy(), np.exp(x[1:].astype(float)) - x.max(0))
    assert len(graphs) == 1


def test_plans_share_weights_and_scratch_and_free_them(network, rng):
    slots = device_of("gpu").backend._scratch._slots
    jitted, earlier = network[0], set(slots)
    jitted(random(rng, 1, 5, 8, 3))
    memory, used = kr.memory(), set(slots)
    jitted(random(rng, 1, 6, 7, 3))
    assert (kr.memory(), set(slots)) == (memory, used)
    assert len(used - earlier) <= 2
    kr.dispose(jitted)
    assert set(slots) <= earlier


@pytest.mark.parametrize("tuning", ["local", "registers"])
@pytest.mark.parametrize("activation", ["relu", "leakyrelu"])
@pytest.mark.parametrize("name", ["conv2d", "depthwise_conv2d"])
def test_a_residual_folds_into_its_product(pretend, rng, name, activation, tuning):
    pretend(work_group=64)
    x, filter = 3 * random(rng, 1, 3, 4, 5), random(rng, 2, 2, 5, 5 if name == "conv2d" else 1)
    x[0, 2, 3, 1] = np.nan
    last = {"linear": lambda y: y, "leakyrelu": kr.nn.leaky_relu}.get(activation)
    last = last or getattr(kr.nn, activation)

    def block(x):
        # The other addend is made after the product.
        return last(getattr(kr.nn, name)(x, filter, padding="same") + kr.abs(x))

    with kr.flags.override(gpu_tuning=tuning):
        y, names = steps(kr.jit(block), x)
    assert len(names) == 1
    want = getattr(oracles, name)(x, filter, padding="same") + np.abs(x)
    assert_close(y.numpy(), oracles.activate(want, activation))


def test_no_fold_goes_through_a_value_that_is_used_again(rng):
    x, filter = random(rng, 1, 3, 3, 5), random(rng, 1, 1, 5, 5)

    def function(x, convolve, relu):
        a, b, c, d, e = (convolve(x * k, filter * k) for k in (1.0, 2.0, 3.0, 4.0, 5.0))
        total = b + c
        return a, a + x, total, relu(total), relu(d) + x, e + x[:, :1]

    results = kr.jit(lambda x: function(x, kr.nn.conv2d, kr.nn.relu))(x)
    expected = function(x, oracles.conv2d, lambda y: np.maximum(y, 0))
    for got, want in zip(results, expected, strict=True):
        assert_close(got.numpy(), want)


def test_outputs_that_share_a_block(rng):
    x = random(rng, 4, 16)
    jitted = kr.jit(lambda x: (kr.reshape(x, (2, 2, 16)), -x, kr.reshape(-x, (64,))))
    given = kr.asarray(x)
    same, negated, flat = jitted(given)
    kr.dispose([given, negated])
    jitted(x + 1)
    np.testing.assert_array_equal(same.numpy(), x.reshape(2, 2, 16))
    np.testing.assert_array_equal(flat.numpy(), -x.ravel())


def test_indices_are_checked_on_every_call(rng):
    table = random(rng, 4, 3)
    jitted = kr.jit(lambda indices: -kr.take(table, indices, axis=0))
    np.testing.assert_array_equal(jitted(np.array([3, -4])).numpy(), -table[[3, 0]])
    with pytest.raises(kr.IndexingError, match="index 4"):
        jitted(np.array([0, 4]))
    np.testing.assert_array_equal(jitted(np.array([1, 1])).numpy(), -table[[1, 1]])
    with pytest.raises(kr.IndexingError, match=f"index {-(2**40)} "):
        jitted(np.array([-(2**40), 0]))


def test_a_long_attention_stores_no_scores(rng):
    slots, x = device_of("gpu").backend._scratch._slots, rng.random((1, 1, 8192, 2), np.float32)
    attend, earlier = kr.jit(lambda x: kr.nn.attention(x, x, x)), set(slots)
    y = attend(x).numpy()
    weights = np.exp(x[0, 0, -1] @ np.float64(x[0, 0].T) / np.sqrt(2))
    np.testing.assert_allclose(y[0, 0, -1], weights @ x[0, 0] / weights.sum(), 1e-4)
    assert sum(slot.size for key, slot in slots.items() if key not in earlier) < 8192**2
