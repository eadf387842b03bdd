"""Attention that is spelt out in one step, and graphs that only look like it."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.graph import optimizer
from kernelry_cpu.simd.targets import AVX2, WASM
from support.layer_cases import Case, lowered, normal
from support.oracles import assert_close
from support.plan_steps import BACKENDS, run_steps

pytestmark = pytest.mark.parametrize("backend", BACKENDS, indirect=True)


@pytest.fixture(autouse=True)
def unnamed(monkeypatch):
    """The optimizer would name the usual spellings, and leave only the odd ones to the regions."""
    passes = [each for each in optimizer.PIPELINE if each.__name__ != "recognize_layers"]
    monkeypatch.setattr(optimizer, "PIPELINE", tuple(passes))


def softmax(xp, x, axis=-1):
    if xp is kr:
        return kr.nn.softmax(x, axis)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def heads(xp, x, count=3):
    return xp.permute_dims(xp.reshape(x, (*x.shape[:2], count, -1)), (0, 2, 1, 3))


def attention(scores=lambda xp, s: s, weights=lambda xp, w: w):
    def function(xp, q, k, v, *more):
        s = scores(xp, heads(xp, q) @ heads(xp, k).mT, *more)
        y = weights(xp, softmax(xp, s)) @ heads(xp, v)
        return xp.reshape(xp.permute_dims(y, (0, 2, 1, 3)), (*q.shape[:2], -1))

    return function


def qkv(rng, queries=19, keys=27, depth=16, columns=32):
    sizes = ((queries, depth), (keys, depth), (keys, columns))
    return [normal(rng, 2, rows, 3 * width) for rows, width in sizes]


def without_nan(fill):
    return lambda xp, w: xp.where(w != w, fill, w)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "sizes", [(4, 33, 16, 32), (3, 2, 16, 32), (205, 150, 32, 64), (25, 16, 5, 37), (7, 17, 70, 3)]
)
def test_heads_are_read_and_written_in_place(backend, rng, sizes, threads):
    with kr.flags.override(num_threads=threads):
        steps = run_steps(attention(lambda xp, s: s / 5.5), *qkv(rng, *sizes))
    assert steps == ["BatchMatMul"]


@pytest.mark.parametrize("shape", [(27,), (2, 1, 1, 27), (19, 27), (3, 19, 27), (2, 3, 19, 1)])
def test_a_mask_broadcasts(backend, rng, shape):
    masked = attention(lambda xp, s, mask: s + mask)
    assert len(run_steps(masked, *qkv(rng), normal(rng, *shape, scale=9))) == 1


def test_a_query_that_sees_no_key_gives_nan_unless_that_is_guarded(backend, rng):
    visible = np.tri(19, 27, -2, bool)

    def hide(xp, s, visible):
        return xp.where(visible, s, -np.inf)

    for weights in (lambda xp, w: w, without_nan(0.0)):
        assert run_steps(attention(hide, weights), *qkv(rng), visible) == ["BatchMatMul"]


@pytest.mark.parametrize(("shape", "fused"), [((2, 1, 19, 1), True), ((), True), ((27,), False)])
def test_whole_rows_of_weights_may_be_blanked(backend, rng, shape, fused):
    def function(xp, q, k, v, blank):
        return attention(weights=lambda xp, w: xp.where(blank, 0.0, w))(xp, q, k, v)

    q, k, v = qkv(rng)
    q[:, ::3] = np.nan
    steps = run_steps(function, q, k, v, np.array(rng.random(shape) < 0.5))
    assert ("Softmax" not in steps) == fused


def test_a_decoding_step_streams_its_keys_instead(backend, rng):
    assert "Softmax" in run_steps(attention(), *qkv(rng, queries=1))


def test_a_new_sequence_length_needs_no_new_kernel(backend, rng):
    def kernels(length):
        def function(q, k, v, mask):
            y = attention(lambda xp, s, mask: s / 3 + mask)(kr, q, k, v, mask)
            return kr.nn.layer_norm(y)

        case = Case(function, (*qkv(rng, length, length), normal(rng, length)), None)
        return [
            step.kernel for step in lowered(case, {"cpu": AVX2, "wasm": WASM}[backend])[1].steps
        ]

    assert kernels(2) == kernels(17) == kernels(48) == kernels(301)


def test_a_hidden_key_has_no_weight_at_all(backend, rng):
    q, k, v = qkv(rng)
    mask = np.where(np.arange(27) < 20, 0, np.finfo(np.float32).min).astype(np.float32)
    function = kr.jit(lambda *given: attention(lambda xp, s, mask: s + mask)(kr, *given))
    before = function(q, k, v, mask).numpy()
    v[:, 20:] = 3e38
    np.testing.assert_array_equal(function(q, k, v, mask).numpy(), before)


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("which", range(3))
def test_special_values_spread_as_in_numpy(backend, rng, which, special):
    given = qkv(rng)
    given[which][1, -1, -1] = special
    assert run_steps(attention(), *given) == ["BatchMatMul"]


def test_keys_may_be_shared_and_lie_either_way_round(backend, rng):
    def function(xp, q, k, v):
        return softmax(xp, q.mT @ k) @ v.mT

    # Heads that share their keys are fused only if they have many queries.
    shared_keys = [(4, 16, 37), (16, 21), (1, 32, 21)]
    shared_queries = [(16, 9), (4, 16, 21), (4, 32, 21)]
    for shapes in (shared_keys, shared_queries):
        assert "Softmax" not in run_steps(function, *(normal(rng, *shape) for shape in shapes))
    few_queries = [(4, 16, 9), *shared_keys[1:]]
    assert "Softmax" in run_steps(function, *(normal(rng, *shape) for shape in few_queries))


def test_the_result_of_one_may_feed_the_softmax_of_another(backend, rng):
    def function(xp, q, k, v):
        return softmax(xp, softmax(xp, q @ k.mT) @ v) @ v

    steps = run_steps(function, *(normal(rng, 2, 16, 16) for _ in range(3)))
    # The two share a product, so only one of them can be fused.
    assert steps.count("Softmax") == 1


NEAR_MISSES = {
    "scores are a result": lambda xp, s, v: (softmax(xp, s) @ v, s),
    "weights are a result": lambda xp, s, v: ((w := softmax(xp, s)) @ v, w),
    "scores are read again": lambda xp, s, v: softmax(xp, s) @ v + s,
    "softmax over queries": lambda xp, s, v: softmax(xp, s, -2) @ v,
    "weights on the right": lambda xp, s, v: v @ softmax(xp, s),
    "weights transposed": lambda xp, s, v: softmax(xp, s).mT @ v,
    "rows recut": lambda xp, s, v: softmax(xp, s.reshape(2, 8, 32)).reshape(s.shape) @ v,
    "scores stretched": lambda xp, s, v: softmax(xp, s + v[:, None]) @ v,
    "scores through relu": lambda xp, s, v: softmax(xp, xp.maximum(s, 0)) @ v,
    "nan becomes one": lambda xp, s, v: without_nan(1.0)(xp, softmax(xp, xp.sqrt(s))) @ v,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_their_meaning(backend, rng, name):
    def function(xp, q, k, v):
        return NEAR_MISSES[name](xp, q @ k.mT, v)

    assert len(run_steps(function, *(normal(rng, 2, 16, 16) for _ in range(3)))) > 1


def test_an_override_of_softmax_takes_effect(backend, rng):
    q, k, v = (normal(rng, 2, 16, 16) for _ in range(3))
    function = kr.jit(lambda q, k, v: kr.nn.softmax(q @ k) @ v)
    function(q, k, v)
    kr.register_kernel("Softmax", backend, override=True)(lambda call: call.inputs["x"].data)
    try:
        assert_close(function(q, k, v).numpy(), np.float64(q) @ k @ v)
    finally:
        kr.unregister_kernel("Softmax", backend)


def test_a_step_function_sees_exact_quotients(backend):
    def function(xp, q, k, v):
        return softmax(xp, xp.floor(q @ k.mT / 41)) @ v

    q, k, v = np.ones((4, 1)), [[41], [0]], [[1], [0]]
    assert run_steps(function, *map(np.float32, (q, k, v))) == ["BatchMatMul"]


@pytest.mark.parametrize(("queries", "fused"), [(8, False), (32, True)])
def test_keys_that_heads_share_are_packed_once_for_few_queries(backend, rng, queries, fused):
    q, k, v = normal(rng, 3, queries, 16), normal(rng, 1, 40, 16), normal(rng, 1, 40, 16)
    steps = run_steps(lambda xp, q, k, v: softmax(xp, q @ k.mT) @ v, q, k, v)
    assert ("Softmax" not in steps) == fused
